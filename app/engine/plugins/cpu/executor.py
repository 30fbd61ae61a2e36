"""The executor that the engine core drives, with its one worker in the same process."""

from concurrent.futures import Future
from pkgutil import resolve_name
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from vllm.config import ModelConfig, VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import ModelRunnerOutput

from app.engine.device import CPU_VISION_TYPES
from app.engine.plugins.cpu.lora_network import LoadedAdapters, LoraNetwork
from app.engine.plugins.cpu.model_runner import ModelRunner
from app.engine.plugins.cpu.networks import Network, PagedNetwork, SequentialNetwork, VisionEncoder, can_page

DEFAULT_CACHE_BYTES = 2 * 2**30


class CpuExecutor(Executor):
    """Passes the engine core's calls to a `Worker`, and returns when they are done."""

    def _init_executor(self) -> None:
        # Some of vLLM's sampling functions are marked for compilation, which takes longer than it saves.
        torch.compiler.set_stance("force_eager")
        bases = [self._worker_class()]
        if extension := self.parallel_config.worker_extension_cls:
            bases.append(resolve_name(extension))
        self._worker = type("Worker", tuple(bases), {})(self.vllm_config)

    def _worker_class(self) -> type["Worker"]:
        return Worker

    def collective_rpc(
        self,
        method: Any,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
    ) -> Any:
        results = [getattr(self._worker, method)(*args, **kwargs or {})]
        return _reply(results, as_future=non_block)

    def execute_model(self, scheduler_output: SchedulerOutput, non_block: bool = False) -> Any:
        output = self._worker.execute_model(scheduler_output)
        return _reply(output, as_future=non_block)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Load an adapter, without the check that vLLM's workers get: ours refuses what it can't apply."""
        return bool(self._worker.add_lora(lora_request))

    def compile_or_warm_up_model(self) -> list[Any]:
        return []

    def check_health(self) -> None:
        """Do nothing, since the worker lives as long as this process."""


class Worker:
    """Answers the calls that the engine core makes on every worker."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._weights = self._load_weights().requires_grad_(False)
        self._adapters = LoadedAdapters(self._weights, config.lora_config) if config.lora_config else None

    def _load_weights(self) -> PreTrainedModel:
        return _load(self._config.model_config)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """Describe every layer as full attention: an upper bound, by which the scheduler limits memory."""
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
        # The scheduler reserves one block.
        one_context = sum(c.max_memory_usage_bytes(self._config) + c.spec.page_size_bytes for c in layers)
        return self._config.cache_config.kv_cache_memory_bytes or max(DEFAULT_CACHE_BYTES, one_context)

    def initialize_from_config(self, caches: list[KVCacheConfig]) -> None:
        network: Network = SequentialNetwork(self._weights)
        if can_page(self._config.model_config.hf_config):
            network = PagedNetwork(self._weights, caches[0].num_blocks, self._config.cache_config.block_size)
        if self._adapters:
            network = LoraNetwork(network, self._adapters)
        self._runner = ModelRunner(self._config, network, VisionEncoder(self._weights))

    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        if self._adapters:
            self._adapters.follow(step)
        return self._runner.execute(step)

    def add_lora(self, adapter: LoRARequest) -> bool:
        assert self._adapters
        self._adapters.load(adapter)
        return True

    def remove_lora(self, adapter_id: int) -> bool:
        assert self._adapters
        return self._adapters.unload(adapter_id)

    def sample_tokens(self, grammar: GrammarOutput | None) -> ModelRunnerOutput:
        return self._runner.sample(grammar)

    def _nothing_to_do(self, *args: Any, **kwargs: Any) -> None:
        pass

    set_kv_cache_layout = set_kv_cache_reclaimable = update_max_model_len = _nothing_to_do
    reset_mm_cache = reset_encoder_cache = synchronize_device = _nothing_to_do
    execute_dummy_batch = probe_forward = shutdown = _nothing_to_do
    # The weights are in the host's memory already.
    sleep = wake_up = _nothing_to_do


def _load(config: ModelConfig) -> PreTrainedModel:
    # vLLM also takes a function here, which transformers does not.
    overrides = config.hf_overrides if isinstance(config.hf_overrides, dict) else {}
    has_vision = config.hf_config.model_type in CPU_VISION_TYPES
    loader = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    return loader.from_pretrained(
        config.model,
        dtype=config.dtype,
        revision=config.revision,
        token=config.hf_token,
        trust_remote_code=config.trust_remote_code,
        **overrides,
    )


def _reply(result: Any, *, as_future: bool) -> Any:
    """The result, in a finished future if the engine core asked for one."""
    if not as_future:
        return result
    future: Future[Any] = Future()
    future.set_result(result)
    return future
