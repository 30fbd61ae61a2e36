"""The CPU executor for a pooling model: transformers' weights, with vLLM's own pooler on top."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.pooler.seqwise import pooler_for_classify, pooler_for_embed
from vllm.pooling_params import PoolingParams
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from app.engine.plugins.cpu.executor import CpuExecutor, Worker


def task_of(model: ModelConfig) -> str:
    """The model's pooling task. vLLM's workers ask their own model class, which is not loaded here."""
    if model.architecture.endswith(("ForTokenClassification", "RewardModel", "ForRewardModeling")):
        return "token_classify"
    if model.score_type == "late-interaction":
        return "token_embed"
    if model.score_type == "cross-encoder" or model.architecture.endswith("ForSequenceClassification"):
        return "classify"
    return "embed"


def load_pooling_weights(model: ModelConfig) -> PreTrainedModel:
    if task_of(model) != "classify":
        # A converted model keeps the names of its layers, by which adapters know them.
        is_converted = model.architecture.endswith("ForCausalLM")
        return _load(AutoModelForCausalLM if is_converted else AutoModel, model)[0]
    if getattr(model.hf_config, "classifier_from_token", None):
        return _with_head_from_tokens(_load(AutoModelForCausalLM, model)[0], model)
    weights, report = _load(AutoModelForSequenceClassification, model)
    if missing := report["missing_keys"]:  # transformers has filled them at random.
        raise ValueError(f"{model.model} is no trained classifier: it lacks {', '.join(sorted(missing))}.")
    return weights


def _load(loader: Any, model: ModelConfig) -> tuple[PreTrainedModel, dict[str, Any]]:
    source = {
        "revision": model.revision,
        "token": model.hf_token,
        "trust_remote_code": model.trust_remote_code,
    }
    config = AutoConfig.from_pretrained(model.model, **source)
    # vLLM also takes a function here, which transformers does not.
    if isinstance(model.hf_overrides, dict):
        config.update(model.hf_overrides)
    config.use_cache = False
    return loader.from_pretrained(
        model.model, config=config, dtype=model.dtype, output_loading_info=True, **source
    )


def _with_head_from_tokens(weights: PreTrainedModel, model: ModelConfig) -> PreTrainedModel:
    """Give a language model a classifier head from the logits of some tokens, such as "no" and "yes"."""
    config = model.hf_config
    ids = cached_tokenizer_from_config(model).convert_tokens_to_ids(config.classifier_from_token)
    rows = weights.get_output_embeddings().weight.detach()[ids]
    if config.method == "from_2_way_softmax":
        rows = rows[1:] - rows[:1]
    weights.score = torch.nn.Linear(rows.shape[1], len(rows), bias=False)
    weights.score.weight = torch.nn.Parameter(rows)
    return weights


class PoolingNetwork:
    """A model's forward pass followed by its pooler. Nothing is cached between steps."""

    def __init__(self, config: VllmConfig, weights: PreTrainedModel) -> None:
        model = config.model_config
        assert model.pooler_config
        self._weights = weights
        self._padding = getattr(weights.config, "pad_token_id", None) or 0
        # An encoder's classifier differs from one architecture to the next, so transformers runs it, and
        # leaves the pooler only the activation. A decoder's is the one layer `score`.
        self._gives_logits = task_of(model) == "classify" and not hasattr(weights, "score")
        with set_current_vllm_config(config):
            if self._gives_logits:
                self._pooler = pooler_for_classify(model.pooler_config, pooling=lambda logits, _: logits)
            elif task_of(model) == "classify":
                score = weights.score.to(model.head_dtype)
                self._pooler = pooler_for_classify(model.pooler_config, classifier=score)
            else:
                self._pooler = pooler_for_embed(model.pooler_config)

    def pool(self, requests: Sequence[NewRequestData]) -> list[torch.Tensor]:
        """One forward pass over whole prompts, which are padded on the right to the longest."""
        prompts = [torch.tensor(list(request.prompt_token_ids or ())) for request in requests]
        lengths = torch.tensor([len(prompt) for prompt in prompts])
        token_ids = pad_sequence(prompts, batch_first=True, padding_value=self._padding)
        is_token = torch.arange(token_ids.shape[1]) < lengths[:, None]
        inputs = {"input_ids": token_ids, "attention_mask": is_token.long()}
        if any(_params(request).extra_kwargs for request in requests):
            inputs["token_type_ids"] = _token_types(requests, token_ids)
        if self._gives_logits:
            states = self._weights(**inputs).logits
        else:
            states = self._weights.base_model(**inputs).last_hidden_state[is_token]
        return list(self._pooler(states, _metadata(requests, lengths)))


def _params(request: NewRequestData) -> PoolingParams:
    assert request.pooling_params
    return request.pooling_params


def _token_types(requests: Sequence[NewRequestData], token_ids: torch.Tensor) -> torch.Tensor:
    types = torch.zeros_like(token_ids)
    for row, request in zip(types, requests, strict=True):
        if extra := _params(request).extra_kwargs:
            start, end = extra["compressed_token_type_ids"]
            row[start:end] = 1
    return types


def _metadata(requests: Sequence[NewRequestData], lengths: torch.Tensor) -> PoolingMetadata:
    metadata = PoolingMetadata(
        prompt_lens=lengths,
        prompt_token_ids=None,
        prompt_token_ids_cpu=None,
        pooling_params=list(map(_params, requests)),
        pooling_states=[PoolingStates() for _ in requests],
    )
    metadata.build_pooling_cursor(np.asarray(lengths), lengths, torch.device("cpu"))
    return metadata


class PoolingExecutor(CpuExecutor):
    """The `CpuExecutor` for a pooling model."""

    def _worker_class(self) -> type[Worker]:
        return PoolingWorker


class PoolingWorker(Worker):
    """A worker that pools each prompt whole, in one step."""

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
    """The key of the prompts that share a forward pass: one adapter, and less padding than tokens."""
    adapter_id = request.lora_request.lora_int_id if request.lora_request else 0
    return adapter_id, request.prompt_len.bit_length()
