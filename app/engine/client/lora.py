"""What the engine's configuration allows of LoRA adapters, and vLLM's form of one."""

from pathlib import Path

from vllm.config import VllmConfig
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest

from app.engine.lora import LoraAdapter


class LoraSupport:
    def __init__(self, config: VllmConfig) -> None:
        self._config = config.lora_config
        # How many adapters one batch can hold.
        self.max_loras: int = self._config.max_loras
        parallel = config.parallel_config
        # Workers on other machines can't read this one's temporary folder.
        self.has_remote_workers: bool = (
            parallel.nnodes > 1
            or "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend)
            or (
                parallel.data_parallel_size_local < parallel.data_parallel_size
                and not parallel.local_engines_only
            )
        )

    def locate(self, source: str) -> Path:
        """The folder of a path or of a repository's name. That may take a download."""
        from vllm.lora.utils import get_adapter_absolute_path  # It imports all of vLLM's layers.

        return Path(get_adapter_absolute_path(source))

    def check_config(self, folder: Path) -> None:
        """Raises if vLLM has no support for this kind of adapter, or its rank is too high."""
        PEFTHelper.from_local_dir(str(folder), None).validate_legal(self._config)


def lora_request(adapter: LoraAdapter) -> LoRARequest:
    return LoRARequest(adapter.name, adapter.id, adapter.folder, is_3d_lora_weight=adapter.is_3d)
