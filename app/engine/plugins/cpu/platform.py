"""The vLLM platform that selects the CPU executor."""

from typing import TYPE_CHECKING

from vllm.platforms.interface import Platform, PlatformEnum

if TYPE_CHECKING:  # vLLM imports this module while it imports that one.
    from vllm.config import VllmConfig

# Applies when `--max-model-len` is not given: the cache must hold one whole context in memory.
DEFAULT_MAX_MODEL_LEN = 16384


class TransformersPlatform(Platform):
    """A platform with no kernels, whose executors run the model through transformers."""

    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "CPU (transformers)"

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing, since the wheel's kernels need a GPU driver."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def check_max_model_len(cls, max_model_len: int) -> int:
        return min(max_model_len, DEFAULT_MAX_MODEL_LEN)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        # Too heavy to import while vLLM picks its platform.
        from app.engine.plugins.cpu.networks import can_page

        executor = "app.engine.plugins.cpu.executor.CpuExecutor"
        if vllm_config.model_config is not None and vllm_config.model_config.runner_type == "pooling":
            executor = "app.engine.plugins.cpu.pooling_executor.PoolingExecutor"
        vllm_config.parallel_config.distributed_executor_backend = executor
        vllm_config.scheduler_config.async_scheduling = False
        if vllm_config.model_config is not None and not can_page(vllm_config.model_config.hf_config):
            cache = vllm_config.cache_config
            cache.enable_prefix_caching = False
            # For a hybrid model vLLM has already derived this from prefix caching.
            cache.mamba_block_size = None
