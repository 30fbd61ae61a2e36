"""vLLM's GPU worker, without the parts that pick a GPU, measure its memory and compile for it."""

from tests.gpu.interpreter.kernel_support import remove_assertions

# isort: split
from contextlib import nullcontext

import torch
from vllm.config import set_current_vllm_config
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from tests.gpu.interpreter import gloo_for_nccl


class InterpretedWorker(Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        self._allow_float32()
        if self.model_config.is_moe:
            import tests.gpu.interpreter.experts  # noqa: F401
        if self.vllm_config.weight_transfer_config:
            gloo_for_nccl.install()
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def _allow_float32(self):
        """The interpreter has no bfloat16, and float16 is too coarse for comparing with transformers."""
        if self.model_config.is_hybrid:
            chunked = "vllm.third_party.flash_linear_attention.ops.chunk:chunk_gated_delta_rule"
            remove_assertions(chunked, about="float32")
        if self.lora_config:
            for name in ("lora_shrink", "lora_expand"):
                remove_assertions(f"vllm.lora.ops.triton_ops.{name}_op:_{name}", about="float16")

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()

    def determine_available_memory(self):
        """Make the dummy run that a GPU's memory is measured by, and return `--kv-cache-memory-bytes`."""
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.profile_run()
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self):
        """Run the made-up requests with which a GPU warms up. They pass through our logits hook."""
        self.model_runner.maybe_remove_all_loras(self.lora_config)
        warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens)
        return CompilationTimes(language_model=0, encoder=0)
