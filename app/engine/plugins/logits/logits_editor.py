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

from app.engine.plugins.logits.logit_rows import Member, MemberRows, Step, Watchlist, force
from app.engine.plugins.logits.thinking_budgets import Budgets
from app.engine.processor_registry import PROCESSORS_KEY
from app.processors.interface import PADDING, Batch, Processor, Row, upload
from parsers import Vocabulary

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState

_seconds: defaultdict[str, float] = defaultdict(float)


@contextmanager
def timed(name: str) -> Iterator[None]:
    """Counts host time. Time on the device shows in vLLM's profiler, under the label."""
    start = time.perf_counter()
    try:
        with record_function(f"logits_processor:{name}"):
            yield
    finally:
        _seconds[name] += time.perf_counter() - start


class WorkerExtension:
    """vLLM mixes this into its worker class, which makes the method callable from the front-end."""

    def take_processor_seconds(self) -> dict[str, float]:
        taken = dict(_seconds)
        _seconds.clear()
        return taken


# Under vLLM's name, because its workers configure no other logger.
logger = logging.getLogger("vllm.prefrontal")

# Stands in for +inf, from which no probabilities can be computed.
LARGEST_LOGIT = 1e9
# Processors work on copies of their rows, for which vLLM has set no memory aside. So a step is taken in
# slices. A logit of a slice takes 9 bytes at the peak, and a row up to 0.4 MB more in `no_repeat_ngram`.
_MAX_LOGITS = 5 * 2**20
_MAX_ROWS = 64


@dataclass
class _Choice:
    request_id: str
    seed: int
    failure_token: int
    arguments: dict[str, BaseModel] = field(default_factory=dict)
    broken: bool = False
    # The host's copy of the committed tokens, kept only for processors that run per request.
    prompt_ids: tuple[int, ...] = ()
    output_ids: tuple[int, ...] = ()


class ChosenProcessors:
    """A row on which a processor fails is filled with NaN, so that all failures are found in one way."""

    def __init__(self, processors: Mapping[str, Processor], watchlist: Watchlist) -> None:
        self._watchlist = watchlist
        self._processors = processors
        self._choices: dict[int, _Choice] = {}

    def add_request(self, slot: int, params: "SamplingParams") -> bool:
        self._choices.pop(slot, None)
        self._watchlist.drop(slot)
        if PROCESSORS_KEY not in (params.extra_args or ()):
            return False
        request_id, seed, failure_token, chosen = params.extra_args[PROCESSORS_KEY]
        choice = self._choices[slot] = _Choice(request_id, seed, failure_token)
        for name, arguments in chosen.items():
            try:
                choice.arguments[name] = self._processors[name].arguments.model_validate_json(arguments)
            except Exception as error:  # An engine on another node may have been started with other specs.
                _report(name, error)
                choice.broken = True
        self._watchlist.watch(slot)
        return True

    def apply(self, logits: torch.Tensor, step: Step) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns, for each slice, its rows and each one's failure token, or -1 if it has not failed."""
        members = self._watchlist.members(step)
        max_rows = min(_MAX_LOGITS // step.states.vocab_size, _MAX_ROWS)
        count = max(max_rows // step.rows_each, 1)
        return [self._apply(logits, step, members[at : at + count]) for at in range(0, len(members), count)]

    def _apply(
        self, logits: torch.Tensor, step: Step, members: list[Member]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows = MemberRows(step, members)
        choices = rows.spread(self._choices[member.slot] for member in members)
        failure_tokens, broken = upload([(c.failure_token, c.broken) for c in choices], logits.device).T
        masked = (logits[rows.indices] == -torch.inf).scatter_(1, failure_tokens[:, None], True)
        failed = broken.bool()
        logits[rows.indices, failure_tokens] = torch.full_like(failure_tokens, -torch.inf, dtype=logits.dtype)
        for name, processor in self._processors.items():
            if takers := [member for member in members if name in self._choices[member.slot].arguments]:
                with timed(name):
                    run = self._run_batched if processor.is_batched else self._run_per_request
                    run(name, logits, step, takers)
                failed = _check(logits, rows.indices, masked, failed)
        return rows.indices, failure_tokens.where(failed, PADDING)

    def _run_batched(self, name: str, logits: torch.Tensor, step: Step, members: list[Member]) -> None:
        rows = MemberRows(step, members)
        choices = rows.spread(self._choices[member.slot] for member in members)
        batch = Batch(
            request_ids=[choice.request_id for choice in choices],
            args=[choice.arguments[name] for choice in choices],
            seeds=[choice.seed for choice in choices],
            logits=logits[rows.indices],
            output_lengths=rows.output_lengths,
            last_tokens=rows.last_tokens,
        )
        try:
            self._processors[name](batch)
            rows.write(logits, batch.logits)
        except Exception as error:
            _report(name, error)
            logits.index_fill_(0, rows.indices, torch.nan)

    def _run_per_request(self, name: str, logits: torch.Tensor, step: Step, members: list[Member]) -> None:
        """This form waits for the device, because it hands over the tokens as Python ints."""
        ctx = step.ctx
        slots, drafts = ctx.expanded_idx_mapping.tolist(), ctx.expanded_local_pos.tolist()
        inputs, positions = ctx.input_ids.tolist(), ctx.pos.tolist()
        takers = {member.slot: member for member in members}
        for index, slot in enumerate(slots):
            if slot not in takers:
                continue
            choice = self._choices[slot]
            if drafts[index] == 0:
                committed = step.states.all_token_ids.gpu[slot, : positions[index] + 1]
                _catch_up(choice, committed, takers[slot].prompt_length)
            drafted = tuple(inputs[index - drafts[index] + 1 : index + 1])
            if PADDING not in drafted:  # vLLM rejects a placeholder draft, and with it the rows that follow.
                self._run_row(name, choice, logits[index], drafted)

    def _run_row(self, name: str, choice: _Choice, logits: torch.Tensor, drafted: tuple[int, ...]) -> None:
        row = Row(
            request_id=choice.request_id,
            args=choice.arguments[name],
            seed=choice.seed,
            logits=logits[:],
            prompt_ids=choice.prompt_ids,
            output_ids=choice.output_ids + drafted,
        )
        try:
            self._processors[name](row)
        except Exception as error:
            _report(name, error)
            logits.fill_(torch.nan)


def _check(
    logits: torch.Tensor, indices: torch.Tensor, masked: torch.Tensor, failed: torch.Tensor
) -> torch.Tensor:
    """Put these rows in order after a processor. Returns which of them have failed, now or before."""
    # What a grammar or the client has ruled out stays out.
    edited = logits[indices].masked_fill_(masked, -torch.inf).clamp_(max=LARGEST_LOGIT)
    failed = failed | ~edited.amax(dim=1).isfinite()
    # The next processor must not trip over another's failure.
    logits[indices] = edited.masked_fill_(failed[:, None], 0.0)
    return failed


def _catch_up(choice: _Choice, committed: torch.Tensor, prompt_length: int) -> None:
    choice.prompt_ids = choice.prompt_ids or tuple(committed[:prompt_length].tolist())
    choice.output_ids += tuple(committed[prompt_length + len(choice.output_ids) :].tolist())


def _report(name: str, error: Exception) -> None:
    # The exception's own message may quote the user's text, so it stays out of the ordinary log.
    # `extract_tb` would find nothing, because the server sets `sys.tracebacklimit` to 0.
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    file = frame.f_code.co_filename
    logger.error("Logits processor %s raised %s at %s:%s", name, type(error).__name__, file, line)
    logger.debug("Logits processor %s", name, exc_info=error)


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
