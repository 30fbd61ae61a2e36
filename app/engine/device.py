"""Where the model runs: on the platform that vLLM finds, or else on our CPU executor."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from app.engine.cpu.plugin import DEVICE_VARIABLE

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

DeviceChoice = Literal["auto", "cuda", "cpu"]

# A CPU step holds up every stream for as long as it runs, so steps are kept short.
CPU_MAX_NUM_SEQS = 64
CPU_MAX_NUM_BATCHED_TOKENS = 512


class DeviceError(Exception):
    """The device can't do what was asked. The message is one line, for the operator."""


@dataclass(frozen=True)
class Device:
    name: str
    fallback: bool


def allow_cpu_fallback(device: DeviceChoice) -> None:
    """Call before importing vLLM, which picks its platform once."""
    os.environ[DEVICE_VARIABLE] = device


def describe_device(device: DeviceChoice) -> Device:
    from vllm.platforms import current_platform

    if device == "cuda" and not current_platform.is_cuda_alike():
        raise DeviceError("--device cuda: no GPU was found. Check the driver, or use --device cpu.")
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


def fit_to_device(args: "EngineArgs") -> None:
    """On the CPU executor, refuse the flags it can't honour and fill in defaults that suit a CPU."""
    if not _on_fallback():
        return
    unsupported = {
        "--tensor-parallel-size above 1": args.tensor_parallel_size > 1,
        "--pipeline-parallel-size above 1": args.pipeline_parallel_size > 1,
        "--speculative-config": args.speculative_config,
        "--enable-lora": args.enable_lora,
        "--kv-transfer-config": args.kv_transfer_config,
        "--prefix-match-unit": args.prefix_match_unit,
    }
    for flag, given in unsupported.items():
        if given:
            raise DeviceError(f"{flag} needs a GPU, and the model is running on the CPU.")
    # By default PyTorch's threads spin for long, which halves the speed when the front-end needs a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    if args.dtype == "auto":
        args.dtype = "float32"  # Most CPUs emulate the 16-bit types, several times slower.
    if args.max_num_seqs is None:
        args.max_num_seqs = CPU_MAX_NUM_SEQS
    if args.max_num_batched_tokens is None and args.enable_chunked_prefill is not False:
        args.max_num_batched_tokens = max(CPU_MAX_NUM_BATCHED_TOKENS, args.max_num_seqs)


def _on_fallback() -> bool:
    from vllm.platforms import current_platform

    from app.engine.cpu.platform import TransformersPlatform

    return isinstance(current_platform, TransformersPlatform)
