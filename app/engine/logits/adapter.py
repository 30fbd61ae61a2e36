"""The one logits processor that vLLM loads from us, on a GPU worker and on the CPU executor alike."""

import torch
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

from app.engine.logits.budgets import Budgets
from app.engine.logits.chosen import ChosenProcessors
from app.engine.logits.registry import PROCESSORS_KEY
from app.engine.logits.rows import Step, force
from app.processors.loading import load_processors


class Adapter(LogitsProcessor):
    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        self._states = req_states
        self._max_drafts = vllm_config.num_speculative_tokens
        self._chosen = ChosenProcessors(
            load_processors(vllm_config.additional_config.get(PROCESSORS_KEY, ()))
        )
        self._budgets = Budgets(
            cached_tokenizer_from_config(vllm_config.model_config),
            req_states.vocab_size,
            req_states.device,
            # The host takes every draft for accepted: this step's, and those of the steps still in flight.
            overshoot=self._max_drafts * (vllm_config.max_concurrent_batches + 1),
        )

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        chose = self._chosen.add_request(req_idx, sampling_params)
        return self._budgets.add_request(req_idx, sampling_params) or chose

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        step = Step(ctx, self._states, self._max_drafts)
        failures = self._chosen.apply(logits, step)
        # A limit overrides the processors, and a failure overrides the limit.
        self._budgets.apply(logits, step)
        if failures is not None:
            force(logits, *failures)
        return logits
