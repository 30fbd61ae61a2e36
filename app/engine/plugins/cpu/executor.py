"""The executor that the engine core drives, with its one worker in the same process."""

from concurrent.futures import Future
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from vllm.config import ModelConfig, VllmConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader.weight_checksum import compute_tensor_digests, zero_weights
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import ModelRunnerOutput

from app.engine.device import CPU_VISION_TYPES
from app.engine.plugins.cpu.lora_network import LoadedAdapters, LoraNetwork
from app.engine.plugins.cpu.model_runner import ModelRunner
from app.engine.plugins.cpu.networks import Network, PagedNetwork, SequentialNetwork, VisionEncoder, can_page
from app.engine.plugins.cpu.weight_transports import RECEIVERS, BroadcastReceiver, PatchReceiver
from app.engine.plugins.cpu.weight_writer import WeightWriter, rewritten_parameters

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
        self._encoder = VisionEncoder(self._weights)
        self._receiver: BroadcastReceiver | PatchReceiver | None = None
        # Set during an update.
        self._writer: WeightWriter | None = None
        # As in vLLM, a folder that the weights were reloaded from takes the checkpoint's place.
        self._folder: Path | None = None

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
        self._runner = ModelRunner(self._config, network, self._encoder)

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

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        assert self._config.weight_transfer_config
        self._receiver = None
        receiver_class = RECEIVERS[self._config.weight_transfer_config.backend]
        self._receiver = receiver_class(init_info, self._config.parallel_config)

    def shutdown_weight_transfer_engine(self) -> None:
        self._receiver = None

    def start_weight_update(self) -> None:
        self._writer = self._new_writer()

    def update_weights(self, update_info: dict[str, Any] | list[dict[str, Any]]) -> None:
        assert self._receiver and self._writer
        if isinstance(update_info, list):
            update_info = update_info[self._config.parallel_config.data_parallel_index]
        self._receiver.receive(update_info, self._writer)

    def finish_weight_update(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.check_whole()

    def reload_weights(self, weights_path: str | None) -> None:
        self._folder = Path(weights_path) if weights_path else self._folder
        writer = self._new_writer()
        if self._folder:
            writer.write_folder(self._folder)
        else:
            writer.write_checkpoint()
        writer.check_whole()

    def _new_writer(self) -> WeightWriter:
        preserved = self._config.model_config.sleep_preserve_parameter_names
        return WeightWriter(self._weights, preserved, self._load_weights)

    def supports_draft_weight_updates(self) -> bool:
        return False

    def compute_weight_checksums(self) -> dict[str, str]:
        prefix = f"dp{self._config.parallel_config.data_parallel_index}:pp0:pcp0:tp0:"
        return {prefix + name: digest for name, digest in compute_tensor_digests(self._weights).items()}

    def reset_weights(self) -> None:
        zero_weights(self._weights)

    def reset_encoder_cache(self) -> None:
        self._encoder.clear()

    def sleep(self, level: int) -> None:
        """At level 2, discard the weights. At level 1 they are in the host's memory already."""
        if level == 2:
            preserved = self._config.model_config.sleep_preserve_parameter_names
            for _, parameter in rewritten_parameters(self._weights, preserved):
                parameter.data = torch.empty_like(parameter)  # It takes no memory until it is written.

    def _nothing_to_do(self, *args: Any, **kwargs: Any) -> None:
        pass

    set_kv_cache_layout = set_kv_cache_reclaimable = update_max_model_len = _nothing_to_do
    reset_mm_cache = synchronize_device = wake_up = _nothing_to_do
    execute_dummy_batch = probe_forward = shutdown = _nothing_to_do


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
