"""A process in which Triton's interpreter runs vLLM's GPU kernels, on CPU tensors."""

import gc
import importlib
import os

from app.engine.device import allow_cpu_fallback
from app.engine.plugins.cpu import plugin
from tests.gpu.other_process import OtherProcess

_ENGINE = "tests.gpu.worker.engine"


def start_interpreter():
    # vLLM keeps Triton without a driver only if it is told that no GPU is visible.
    variables = os.environ | {
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    return OtherProcess(_ENGINE, variables, _prepare)


def _prepare():
    gc.disable()  # The imports make millions of lasting objects.
    allow_cpu_fallback("cpu")
    plugin.PLATFORM = "tests.gpu.worker.interpreted_platform.InterpretedPlatform"
    # vLLM's own stand-ins for streams, events and pinned memory.
    importlib.import_module("vllm.v1.worker.cpu.shm")

    from triton import language
    from triton.language.extra import libdevice
    from triton.runtime.interpreter import InterpreterOptions, interpreter_builder

    libdevice.log1p = lambda x: language.log(1.0 + x)  # The interpreter has no libdevice.
    # A compiled kernel has no such checks either, and they take a fifth of the time.
    interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)
    importlib.import_module(_ENGINE)
    gc.freeze()
    gc.enable()
