"""The CPU executor for a pooling model. It keeps no cache: each prompt comes whole, in one step."""

from contextlib import nullcontext
from itertools import groupby

from transformers import PreTrainedModel
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import ModelRunnerOutput

from app.engine.plugins.cpu.executor import CpuExecutor, Worker
from app.engine.plugins.cpu.pooling_network import PoolingNetwork, load_pooling_weights, task_of


class PoolingExecutor(CpuExecutor):
    def _worker_class(self) -> type[Worker]:
        return PoolingWorker


class PoolingWorker(Worker):
    def _load_weights(self) -> PreTrainedModel:
        return load_pooling_weights(self._config.model_config)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return (task_of(self._config.model_config),)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return {}

    def initialize_from_config(self, caches: list[KVCacheConfig]) -> None:
        self._network = PoolingNetwork(self._config, self._weights)

    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput:
        requests = sorted(step.scheduled_new_reqs, key=_group)
        vectors = []
        for _, members in groupby(requests, _group):
            group = list(members)
            with self._adapters.applied(group[0].lora_request) if self._adapters else nullcontext():
                vectors += self._network.pool(group)
        ids = [request.req_id for request in requests]
        return ModelRunnerOutput(ids, [[] for _ in ids], pooler_output=vectors)


def _group(request: NewRequestData) -> tuple[int, int]:
    """Prompts share a forward pass if they have one adapter, and padding is less than half of the work."""
    adapter_id = request.lora_request.lora_int_id if request.lora_request else 0
    return adapter_id, len(request.prompt_token_ids).bit_length()
