"""The executor that the engine core drives, with its one worker in the same process."""

from concurrent.futures import Future
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from vllm.config import ModelConfig, VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import ModelRunnerOutput

from app.engine.cpu.model import Model, SequentialModel
from app.engine.cpu.paged import PagedModel, can_page
from app.engine.cpu.runner import Runner

DEFAULT_CACHE_BYTES = 2 * 2**30


class CpuExecutor(Executor):
    def _init_executor(self) -> None:
        # Some of vLLM's sampling functions are marked for compilation, which takes longer than it saves.
        torch.compiler.set_stance("force_eager")
        extension = self.parallel_config.worker_extension_cls
        bases = (Worker, resolve_obj_by_qualname(extension)) if extension else (Worker,)
        self._worker = type("Worker", bases, {})(self.vllm_config)

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
    ) -> Any:
        results = [getattr(self._worker, method)(*args, **kwargs or {})]
        return _done(results) if non_block else results

    def execute_model(self, scheduler_output: SchedulerOutput, non_block: bool = False) -> Any:
        output = self._worker.execute_model(scheduler_output)
        return _done(output) if non_block else output

    def compile_or_warm_up_model(self) -> list[Any]:
        return []

    def check_health(self) -> None:
        """The worker lives as long as this process."""


class Worker:
    """Answers the calls that the engine core makes on every worker."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._weights = _load(config.model_config).requires_grad_(False)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """Every layer counts as full attention: an upper bound, by which the scheduler limits memory."""
        model, parallel = self._config.model_config, self._config.parallel_config
        spec = AttentionSpec(
            block_size=self._config.cache_config.block_size,
            num_kv_heads=model.get_num_kv_heads(parallel),
            head_size=model.get_head_size(),
            dtype=model.dtype,
        )
        layer = FullAttentionManager.layer_config(spec)
        return {f"layers.{index}": layer for index in range(model.get_num_layers(parallel))}

    def determine_available_memory(self) -> int:
        layers = self.get_kv_cache_layer_configs().values()
        # The scheduler keeps one block aside.
        one_context = sum(c.max_memory_usage_bytes(self._config) + c.spec.page_size_bytes for c in layers)
        return self._config.cache_config.kv_cache_memory_bytes or max(DEFAULT_CACHE_BYTES, one_context)

    def initialize_from_config(self, caches: list[KVCacheConfig]) -> None:
        model: Model = SequentialModel(self._weights)
        if can_page(self._config.model_config.hf_config):
            model = PagedModel(self._weights, caches[0].num_blocks, self._config.cache_config.block_size)
        self._runner = Runner(self._config, model)

    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        return self._runner.execute(step)

    def sample_tokens(self, grammar: GrammarOutput | None) -> ModelRunnerOutput:
        return self._runner.sample(grammar)

    def _nothing_to_do(self, *args: Any) -> None:
        pass

    set_kv_cache_layout = set_kv_cache_reclaimable = update_max_model_len = _nothing_to_do
    reset_mm_cache = reset_encoder_cache = synchronize_device = _nothing_to_do
    execute_dummy_batch = probe_forward = shutdown = _nothing_to_do


def _load(config: ModelConfig) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(
        config.model,
        dtype=config.dtype,
        revision=config.revision,
        token=config.hf_token,
        trust_remote_code=config.trust_remote_code,
        **config.hf_overrides if isinstance(config.hf_overrides, dict) else {},
    )


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
