"""A process in which Triton's interpreter runs vLLM's GPU kernels, on CPU tensors."""

import gc
import importlib
import os
import sys

from tests.gpu.interpreter.installation import VARIABLES
from tests.gpu.other_process import OtherProcess

_ENGINE = "tests.gpu.worker.engine"


def start_interpreter():
    return OtherProcess(_ENGINE, os.environ | VARIABLES | {"VLLM_LOGGING_LEVEL": "ERROR"}, _prepare)


def _prepare():
    sys.path += os.environ["PYTHONPATH"].split(":")  # A spawned process has its parent's path instead.
    gc.disable()  # The imports make millions of lasting objects.
    for module in ("tests.gpu.interpreter.kernel_support", _ENGINE):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
