"""Edits a step's logits: first the processors that requests chose, and then the limits on thinking.

This module and those below it import vLLM only for its types, so they can be measured wherever PyTorch runs.
"""

import logging
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from pydantic import BaseModel
from torch.profiler import record_function

from app.engine.plugins.logits.logit_rows import RequestRows, Step, StepRequest, TrackedRequests, force
from app.engine.plugins.logits.thinking_budgets import ThinkingBudgets
from app.engine.processor_registry import PROCESSORS_KEY
from app.processors import PADDING, Batch, Processor, Row, upload
from parsers import Vocabulary

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState

# Under vLLM's name, because its workers configure no other logger.
logger = logging.getLogger("vllm.prefrontal")

# Stands in for +inf, from which no probabilities can be computed.
_MAX_LOGIT_VALUE = 1e9
# Processors work on copies of their rows, for which vLLM has reserved no memory. So a step is taken in
# slices. A logit of a slice takes 9 bytes at the peak, and a row up to 0.4 MB more in `no_repeat_ngram`.
_MAX_LOGITS = 5 * 2**20
_MAX_ROWS = 64

# The host's time in each processor, since the front-end last took it.
_seconds: defaultdict[str, float] = defaultdict(float)


class LogitsEditor:
    """The methods of vLLM's logits processor, without its base class."""

    def __init__(
        self,
        processors: Mapping[str, Processor],
        vocabulary: Vocabulary,
        states: "LogitsProcRequestState",
        max_drafts: int,
    ) -> None:
        self._states = states
        self._max_drafts = max_drafts
        self._chosen = _ChosenProcessors(processors, TrackedRequests(states))
        self._budgets = ThinkingBudgets(vocabulary, states.vocab_size, states.device, TrackedRequests(states))

    def add_request(self, req_idx: int, sampling_params: "SamplingParams") -> bool:
        """Take note of a new request in this slot. Returns whether its logits will need editing."""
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


class WorkerExtension:
    """Lets the front-end read the processors' times. vLLM mixes this into its worker class."""

    def take_processor_seconds(self) -> dict[str, float]:
        taken = dict(_seconds)
        _seconds.clear()
        return taken


@dataclass
class _ProcessorState:
    """What a worker keeps for a request that chose processors."""

    request_id: str
    seed: int
    failure_token: int
    arguments: dict[str, BaseModel] = field(default_factory=dict)
    broken: bool = False
    # The host's copy of the committed tokens, kept only for processors that run per request.
    prompt_ids: tuple[int, ...] = ()
    output_ids: tuple[int, ...] = ()


class _ChosenProcessors:
    """Runs the processors that requests chose.

    A row on which a processor fails is filled with NaN, so that all failures are found in one way.
    """

    def __init__(self, processors: Mapping[str, Processor], tracked: TrackedRequests) -> None:
        self._tracked = tracked
        self._processors = processors
        self._states: dict[int, _ProcessorState] = {}

    def add_request(self, slot: int, params: "SamplingParams") -> bool:
        self._states.pop(slot, None)
        self._tracked.drop(slot)
        if not params.extra_args or PROCESSORS_KEY not in params.extra_args:
            return False
        request_id, seed, failure_token, chosen = params.extra_args[PROCESSORS_KEY]
        state = self._states[slot] = _ProcessorState(request_id, seed, failure_token)
        for name, arguments in chosen.items():
            try:
                state.arguments[name] = self._processors[name].arguments.model_validate_json(arguments)
            except Exception as error:  # An engine on another node may have been started with other specs.
                _log_failure(name, error)
                state.broken = True
        self._tracked.track(slot)
        return True

    def apply(self, logits: torch.Tensor, step: Step) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Edit the logits in slices. Returns each slice's rows, and each row's failure token or else -1."""
        requests = self._tracked.in_step(step)
        max_rows = min(_MAX_LOGITS // step.states.vocab_size, _MAX_ROWS)
        count = max(max_rows // step.rows_each, 1)
        return [self._apply(logits, step, requests[at : at + count]) for at in range(0, len(requests), count)]

    def _apply(
        self, logits: torch.Tensor, step: Step, requests: list[StepRequest]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows = RequestRows(step, requests)
        states = rows.spread(self._states[request.slot] for request in requests)
        failure_tokens, broken = upload([(c.failure_token, c.broken) for c in states], logits.device).T
        forbidden = (logits[rows.indices] == -torch.inf).scatter_(1, failure_tokens[:, None], True)
        failed = broken.bool()
        logits[rows.indices, failure_tokens] = torch.full_like(failure_tokens, -torch.inf, dtype=logits.dtype)
        for name, processor in self._processors.items():
            if choosers := [request for request in requests if name in self._states[request.slot].arguments]:
                with _timed(name):
                    run = self._run_batched if processor.is_batched else self._run_per_request
                    run(name, logits, step, choosers)
                failed = _sanitize(logits, rows.indices, forbidden, failed)
        return rows.indices, failure_tokens.where(failed, PADDING)

    def _run_batched(self, name: str, logits: torch.Tensor, step: Step, requests: list[StepRequest]) -> None:
        rows = RequestRows(step, requests)
        states = rows.spread(self._states[request.slot] for request in requests)
        batch = Batch(
            request_ids=[state.request_id for state in states],
            args=[state.arguments[name] for state in states],
            seeds=[state.seed for state in states],
            logits=logits[rows.indices],
            output_lengths=rows.output_lengths,
            last_tokens=rows.last_tokens,
        )
        try:
            self._processors[name](batch)
            rows.write(logits, batch.logits)
        except Exception as error:
            _log_failure(name, error)
            logits.index_fill_(0, rows.indices, torch.nan)

    def _run_per_request(
        self, name: str, logits: torch.Tensor, step: Step, requests: list[StepRequest]
    ) -> None:
        """Call a processor for each row. This waits for the device, to hand over the tokens as ints."""
        ctx = step.ctx
        slots, drafts = ctx.expanded_idx_mapping.tolist(), ctx.expanded_local_pos.tolist()
        inputs, positions = ctx.input_ids.tolist(), ctx.pos.tolist()
        choosers = {request.slot: request for request in requests}
        for index, slot in enumerate(slots):
            if slot not in choosers:
                continue
            state = self._states[slot]
            if drafts[index] == 0:
                committed = step.states.all_token_ids.gpu[slot, : positions[index] + 1]
                _catch_up(state, committed, choosers[slot].prompt_length)
            drafted = tuple(inputs[index - drafts[index] + 1 : index + 1])
            if PADDING not in drafted:  # vLLM rejects a placeholder draft, and with it the rows that follow.
                self._run_row(name, state, logits[index], drafted)

    def _run_row(
        self, name: str, state: _ProcessorState, logits: torch.Tensor, drafted: tuple[int, ...]
    ) -> None:
        row = Row(
            request_id=state.request_id,
            args=state.arguments[name],
            seed=state.seed,
            logits=logits[:],
            prompt_ids=state.prompt_ids,
            output_ids=state.output_ids + drafted,
        )
        try:
            self._processors[name](row)
        except Exception as error:
            _log_failure(name, error)
            logits.fill_(torch.nan)


def _sanitize(
    logits: torch.Tensor, indices: torch.Tensor, forbidden: torch.Tensor, failed: torch.Tensor
) -> torch.Tensor:
    """Make these rows safe to sample after a processor. Returns which have failed, now or before."""
    # What a grammar or the client has ruled out stays out.
    edited = logits[indices].masked_fill_(forbidden, -torch.inf).clamp_(max=_MAX_LOGIT_VALUE)
    failed = failed | ~edited.amax(dim=1).isfinite()
    # The next processor must not trip over another's failure.
    logits[indices] = edited.masked_fill_(failed[:, None], 0.0)
    return failed


def _catch_up(state: _ProcessorState, committed: torch.Tensor, prompt_length: int) -> None:
    """Bring the host's copy of a request's tokens up to date."""
    state.prompt_ids = state.prompt_ids or tuple(committed[:prompt_length].tolist())
    state.output_ids += tuple(committed[prompt_length + len(state.output_ids) :].tolist())


def _log_failure(name: str, error: Exception) -> None:
    # The exception's own message may quote the user's text, so it stays out of the ordinary log.
    # `extract_tb` would find nothing, because the server sets `sys.tracebacklimit` to 0.
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    file = frame.f_code.co_filename
    logger.error("Logits processor %s raised %s at %s:%s", name, type(error).__name__, file, line)
    logger.debug("Logits processor %s", name, exc_info=error)


@contextmanager
def _timed(name: str) -> Iterator[None]:
    """Count a processor's time on the host. Time on the device shows in vLLM's profiler, under the label."""
    start = time.perf_counter()
    try:
        with record_function(f"logits_processor:{name}"):
            yield
    finally:
        _seconds[name] += time.perf_counter() - start
