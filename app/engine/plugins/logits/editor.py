"""All that we do to a step's logits: the processors that requests chose, and then the limits on thinking.

This module and those below it import vLLM only for its types, so they can be measured wherever PyTorch runs.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from app.engine.plugins.logits.chosen import ChosenProcessors
from app.engine.plugins.logits.rows import Step, Watchlist, force
from app.engine.plugins.thinking_budget.budgets import Budgets
from app.processors.interface import Processor
from parsers import Vocabulary

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState


class LogitsEditor:
    def __init__(
        self,
        processors: Mapping[str, Processor],
        vocabulary: Vocabulary,
        states: "LogitsProcRequestState",
        max_drafts: int,
    ) -> None:
        self._states = states
        self._max_drafts = max_drafts
        self._chosen = ChosenProcessors(processors, Watchlist(states))
        self._budgets = Budgets(vocabulary, states.vocab_size, states.device, Watchlist(states))

    def add_request(self, req_idx: int, sampling_params: "SamplingParams") -> bool:
        chose = self._chosen.add_request(req_idx, sampling_params)
        is_limited = self._budgets.add_request(req_idx, sampling_params)
        return chose or is_limited

    def apply(self, logits: torch.Tensor, ctx: "LogitsContext") -> torch.Tensor:
        step = Step(ctx, self._states, self._max_drafts)
        failures = self._chosen.apply(logits, step)
        # A limit overrides the processors, and a failure overrides the limit.
        self._budgets.apply(logits, step)
        for indices, tokens in failures:
            force(logits, indices, tokens)
        return logits
