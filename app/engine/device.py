"""Where the model runs: on the platform that vLLM finds, or else on our CPU executor."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from app.engine.plugins.cpu.plugin import DEVICE_VARIABLE

if TYPE_CHECKING:
    from vllm.engine.arg_utils import AsyncEngineArgs

DeviceChoice = Literal["auto", "cuda", "cpu"]

# A CPU step holds up every stream for as long as it runs, so steps are kept short.
CPU_MAX_NUM_SEQS = 64
CPU_MAX_NUM_BATCHED_TOKENS = 512
# The models whose images the CPU executor can encode: Idefics3 and SmolVLM, and SmolVLM2.
CPU_VISION_TYPES = frozenset({"idefics3", "smolvlm"})
# The back ends of --weight-transfer-config that it has, in `plugins/cpu/weight_transports.py`.
_CPU_WEIGHT_BACKENDS = ("nccl", "sparse_disk")

# Takes the place of `auto` once vLLM has found a platform other than our fallback.
_ALREADY_FOUND = "found"
# One step of a large model on a few cores takes minutes.
_CPU_STALL_SECONDS = 900
# So that vLLM's own timeout comes first, and its log says which call hung.
_STALL_MARGIN_SECONDS = 30


class DeviceError(Exception):
    """The device can't do what was asked. The message is one line, for the operator."""


@dataclass(frozen=True)
class Device:
    """The device that vLLM found. `fallback` says that it is our CPU executor."""

    name: str
    fallback: bool


def allow_cpu_fallback(device: DeviceChoice) -> None:
    """Tell our platform plug-in which device was chosen. Call it before importing vLLM."""
    os.environ[DEVICE_VARIABLE] = device


def settled_device(device: DeviceChoice) -> str:
    """The value for `keep_device` that holds other processes to the device that this one found."""
    if device != "auto":
        return device
    return "cpu" if _on_fallback() else _ALREADY_FOUND


def keep_device(settled: str) -> None:
    """Make the processes that start from now on get the same kind of device, or fail.

    Each picks its platform anew, and vLLM takes any error of the driver for "no GPU". After a GPU's fault,
    `auto` would otherwise load the model on the CPU, and nobody would be told.
    """
    os.environ[DEVICE_VARIABLE] = settled


def describe_device(device: DeviceChoice) -> Device:
    """The device that vLLM has found. Raises `DeviceError` if there is none, or not the one chosen."""
    from vllm.platforms import current_platform

    if device == "cuda" and not current_platform.is_cuda_alike():
        raise DeviceError("--device cuda: no GPU was found. Check the driver, or use --device cpu.")
    if current_platform.is_unspecified() and os.environ.get(DEVICE_VARIABLE) == _ALREADY_FOUND:
        raise DeviceError("The GPU on which the server started is no longer found. Check the driver.")
    if current_platform.is_unspecified():
        raise DeviceError(
            "vLLM found no device and did not load the CPU fallback. "
            "Install the prefrontal package, and name it in VLLM_PLUGINS if that is set."
        )
    try:
        name = current_platform.get_device_name()
    except NotImplementedError:
        name = current_platform.device_name
    return Device(name, fallback=_on_fallback())


def default_stall_seconds(device: Device) -> float:
    """How long the engine may be silent before it counts as hung.

    A step may take minutes while it compiles a kernel, so it gets as long as vLLM gives it.
    """
    from vllm import envs

    seconds = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS + _STALL_MARGIN_SECONDS
    return max(seconds, _CPU_STALL_SECONDS) if device.fallback else seconds


def fit_to_device(args: "AsyncEngineArgs") -> None:
    """On the CPU executor, refuse the flags it can't honour and fill in defaults that suit a CPU."""
    if not _on_fallback():
        # As `vllm serve` does, since a driver that has been used doesn't survive a fork. The CPU executor
        # has no driver, and forking saves each of several engines an import of vLLM.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        return
    unsupported = {
        "--tensor-parallel-size above 1": args.tensor_parallel_size > 1,
        "--pipeline-parallel-size above 1": args.pipeline_parallel_size > 1,
        "--speculative-config": args.speculative_config,
        "--profiler-config": args.profiler_config.profiler,
        "--kv-transfer-config": args.kv_transfer_config,
        "--prefix-match-unit": args.prefix_match_unit,
        "--enable-return-routed-experts": args.enable_return_routed_experts or args.aux_output_config.enabled,
    }
    if transfer := args.weight_transfer_config:
        flag = f"--weight-transfer-config with a backend other than {' or '.join(_CPU_WEIGHT_BACKENDS)}"
        unsupported[flag] = transfer.backend not in _CPU_WEIGHT_BACKENDS
    for flag, given in unsupported.items():
        if given:
            raise DeviceError(f"{flag} needs a GPU, and the model is running on the CPU.")
    # By default PyTorch's threads spin for long, which halves the speed when the front-end needs a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    args.mm_device_do_normalize = False  # The encoders of transformers take pixels that are normalised.
    if args.dtype == "auto":
        args.dtype = "float32"  # Most CPUs emulate the 16-bit types, several times slower.
    if args.max_num_seqs is None:
        args.max_num_seqs = CPU_MAX_NUM_SEQS
    if args.max_num_batched_tokens is None and args.enable_chunked_prefill is not False:
        args.max_num_batched_tokens = max(CPU_MAX_NUM_BATCHED_TOKENS, args.max_num_seqs)


def _on_fallback() -> bool:
    from vllm.platforms import current_platform

    from app.engine.plugins.cpu.platform import TransformersPlatform

    return isinstance(current_platform, TransformersPlatform)
