"""Closes the reasoning of requests that have reached their limit.

vLLM's own budget doesn't do this job: it counts from a tag in the prompt, which a user can type, forces its
closer into a tool call, and has no limit by position.

Only the device has a request's newest tokens, and the host must never wait for it. So until a request may be
due, nothing is done at all. From then on, each step has the device read the output and force what it must.
The step also sends the host, without waiting, the state after the tokens that are committed. Once that has
arrived, later steps read only the tokens after it, and none at all if the reasoning has ended.

That only saves work. What is forced depends on the output alone, however late a copy arrives. So rejected
drafts, preemption and the ranks of tensor parallelism need no care.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from app.engine.constraints import LIMIT_KEY, ReasoningFormat, WorkerLimit
from app.engine.forced_tokens import OPENING_TOKENS
from app.engine.plugins.logits.logit_rows import (
    Readback,
    RequestRows,
    Step,
    StepRequest,
    TrackedRequests,
    force,
)
from app.engine.plugins.logits.reasoning_tracker import ReasoningTracker, VocabularyBytes
from app.processors import PADDING, upload
from parsers import Vocabulary

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams

# Rows times tokens times states, read at once. Each takes 12 bytes at the peak.
_MAX_ELEMENTS = 2**21
# Finding a token takes about as much memory as this many states do.
_ELEMENTS_PER_TOKEN = 8


class _Progress(NamedTuple):
    """What the host knows of an output: after `length` tokens it was in `state`."""

    length: int
    state: int
    opening_length: int


@dataclass(slots=True)
class _BudgetState:
    """What a worker keeps for a request with a limit on its thinking."""

    limit: WorkerLimit
    tracker: ReasoningTracker
    has_grammar: bool
    progress: _Progress

    @property
    def is_opening(self) -> bool:
        """Whether the opening may be longer than the host knows."""
        length, _, opening_length = self.progress
        return not self.limit.starts_open and opening_length == length < OPENING_TOKENS


class ThinkingBudgets:
    """Forces the end of the reasoning in the rows whose limit is reached."""

    def __init__(
        self, vocabulary: Vocabulary, vocab_size: int, device: torch.device, tracked: TrackedRequests
    ) -> None:
        self._vocabulary = VocabularyBytes(vocabulary, vocab_size)
        self._device = device
        self._tracked = tracked
        self._trackers: dict[str, ReasoningTracker] = {}
        self._budgets: dict[int, _BudgetState] = {}
        self._in_flight: deque[tuple[list[tuple[int, _BudgetState]], Readback]] = deque()

    def add_request(self, slot: int, params: "SamplingParams") -> bool:
        self._budgets.pop(slot, None)
        self._tracked.drop(slot)
        if not params.extra_args or LIMIT_KEY not in params.extra_args:
            return False
        limit = WorkerLimit(*params.extra_args[LIMIT_KEY])
        tracker = self._tracker(limit.packed_format)
        state = tracker.automaton.start(limit.starts_open)
        has_grammar = params.structured_outputs is not None
        self._budgets[slot] = _BudgetState(limit, tracker, has_grammar, _Progress(0, state, 0))
        self._tracked.track(slot, from_output_length=min(limit.budget, limit.close_by))
        return True

    def apply(self, logits: torch.Tensor, step: Step) -> None:
        self._receive_progress()
        by_tracker = defaultdict(list)
        for request in self._tracked.in_step(step):
            by_tracker[self._budgets[request.slot].tracker].append(request)
        for tracker, requests in by_tracker.items():
            for group, width in self._groups(tracker, requests, step.rows_each):
                self._close(logits, tracker, RequestRows(step, group), width)

    def _tracker(self, packed_format: str) -> ReasoningTracker:
        if packed_format not in self._trackers:
            form = ReasoningFormat.unpack(packed_format)
            self._trackers[packed_format] = ReasoningTracker(form, self._vocabulary, self._device)
        return self._trackers[packed_format]

    def _receive_progress(self) -> None:
        """Take in the copies that have arrived, and stop tracking requests whose reasoning has ended."""
        while self._in_flight and self._in_flight[0][1].has_arrived():
            owners, readback = self._in_flight.popleft()
            for (slot, budget), progress in zip(owners, readback.values(), strict=True):
                budget.progress = _Progress(*progress)
                has_ended = budget.progress.state == budget.tracker.automaton.ended
                # The slot may have gone to another request meanwhile.
                if has_ended and self._budgets.get(slot) is budget:
                    self._tracked.drop(slot)

    def _unread(self, request: StepRequest) -> int:
        """An upper bound on the tokens of a request's output that the host knows nothing about."""
        return max(request.max_output - self._budgets[request.slot].progress.length, 1)

    def _groups(
        self, tracker: ReasoningTracker, requests: list[StepRequest], rows_each: int
    ) -> Iterator[tuple[list[StepRequest], int]]:
        """Groups that fit in memory and have about as much to read, each with the tokens to read at once."""
        max_tokens = max(_MAX_ELEMENTS // ((tracker.state_count + _ELEMENTS_PER_TOKEN) * rows_each), 1)
        requests = sorted(requests, key=self._unread, reverse=True)
        while requests:
            # Both are powers of two: one that covers what is unread, and one that fits.
            width = min(2 ** (self._unread(requests[0]) - 1).bit_length(), 2 ** (max_tokens.bit_length() - 1))
            count = max_tokens // width
            yield requests[:count], width
            requests = requests[count:]

    def _close(self, logits: torch.Tensor, tracker: ReasoningTracker, rows: RequestRows, width: int) -> None:
        """Read the rows' new tokens, `width` at a time, force what is due, and send the host the state."""
        budgets = [self._budgets[request.slot] for request in rows.requests]
        numbers = [
            (
                *each.progress,
                each.is_opening,
                each.limit.budget,
                each.limit.close_by,
                each.limit.first_token,
                each.has_grammar,
            )
            for each in budgets
        ]
        columns = upload(rows.spread(numbers), self._device).unbind(dim=1)
        read, states, opening, is_opening, budget, close_by, first_tokens, has_grammar = columns

        if any(each.is_opening for each in budgets):
            head = rows.tokens(rows.prompt_lengths, OPENING_TOKENS)
            opening = torch.where(is_opening.bool(), tracker.opening_length(head), opening)
        due = torch.minimum(opening + budget, close_by)
        for offset in range(0, max(map(self._unread, rows.requests)), width):
            tokens = rows.tokens(rows.prompt_lengths + read + offset, width)
            states = tracker.advance(states, tokens, past_due=read + offset - due)

        tokens = tracker.forced_tokens(states, rows.output_lengths - due, first_tokens)
        # The scheduler fails a request whose grammar rejects a token. Any other restriction gives way.
        refused = has_grammar.bool() & (logits[rows.indices, tokens] == -torch.inf)
        force(logits, rows.indices, tokens.masked_fill(refused, PADDING))

        progress = rows.without_drafts(torch.stack([rows.output_lengths, states, opening], dim=1))
        owners = [(request.slot, each) for request, each in zip(rows.requests, budgets, strict=True)]
        self._in_flight.append((owners, Readback(progress)))
