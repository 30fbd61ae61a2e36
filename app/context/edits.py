"""The edits that shorten a history without the model: clearing results, clearing reasoning, truncation.

Each changes only the request's own copy of the history, and none touches instructions or the newest turn.
`measured_history.py` says how their steps are chosen.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple, Protocol

from msgspec.structs import replace

from app.context.measured_history import MeasuredHistory, call_text, marks
from app.context.turns import cut_before, cut_points, is_instruction, newest_step
from app.prompt import HistoryCall, Message
from app.prompt.history.normalize import pair_results
from app.work import in_thread

CLEARED = "[This result was cleared.]"

EditKind = Literal["clear_tool_uses", "clear_thinking", "truncation"]


@dataclass(frozen=True, slots=True)
class AppliedEdit:
    """What an edit has taken out of a history."""

    kind: EditKind
    # Of results, of turns with reasoning, or of messages.
    count: int
    # By how much the prompt is shorter. Truncation never renders the whole history, and leaves this at 0.
    tokens: int = 0


class Edit(Protocol):
    async def apply(self, history: MeasuredHistory) -> AppliedEdit | None:
        """Change the history, if that is due."""


@dataclass(frozen=True, slots=True)
class Truncate:
    """Drops the oldest turns and steps of a history that leaves the reply too little room."""

    async def apply(self, history: MeasuredHistory) -> AppliedEdit | None:
        messages = history.messages
        points, guess = await in_thread(self._points, history)
        if await history.take_least(points, lambda point: cut_before(messages, point), history.budget, guess):
            return AppliedEdit("truncation", len(messages) - len(history.messages))
        return None

    def _points(self, history: MeasuredHistory) -> tuple[list[int], int]:
        """The cut points that are a step apart, and the index of the first that is likely to do."""
        messages = history.messages
        points = [0, *cut_points(messages, prefilled=history.conversation.continue_final_message)]
        weights = (0 if is_instruction(message) else history.weight(message) for message in messages)
        totals = list(accumulate(weights, initial=0))
        # The step is the same whatever the request's limit on its output, since that may change.
        step = history.step(history.max_model_len, 3 / 8)
        points = [points[index] for index in marks([totals[point] for point in points], step)]
        excess = history.fixed_weight() + totals[-1] - history.budget
        return points, bisect_left(points, excess, key=totals.__getitem__)


class _ToolUse(NamedTuple):
    """A call that has a result, by the positions of the two messages."""

    call: HistoryCall
    call_position: int
    result_position: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ClearToolUses:
    """Puts a note in place of the oldest results, once the prompt or their number has passed a trigger."""

    max_tokens: int | None = None
    # A trigger in place of `max_tokens`.
    max_uses: int | None = None
    keep: int = 3
    # Nothing is cleared unless that saves so many tokens.
    min_cleared_tokens: int = 0
    excluded_tools: Collection[str] = ()
    # The calls' arguments go too: those of all tools, or of the named ones.
    clears_inputs: bool | Collection[str] = False

    async def apply(self, history: MeasuredHistory) -> AppliedEdit | None:
        before = history.conversation
        max_size: float = math.inf
        if self.max_uses is None:
            max_size = history.trigger(self.max_tokens, default_share=1 / 2)
            if await history.size() <= max_size:
                return None
        messages = await in_thread(pair_results, history.messages)
        uses, total = await in_thread(self._clearable, messages)
        if not uses or total <= (self.max_uses or 0):
            return None

        size = await _countable_size(history)
        totals = await in_thread(self._totals, history, messages, uses)
        counts = await in_thread(self._counts, history, totals, total, max_size)
        if self.min_cleared_tokens:
            max_size = min(max_size, size - self.min_cleared_tokens)
        guess = bisect_left(counts, size - max_size, key=totals.__getitem__)
        count = await history.take_least(counts, lambda n: self._cleared(messages, uses[:n]), max_size, guess)
        saved = size - await _countable_size(history)
        if self.min_cleared_tokens and saved < self.min_cleared_tokens:
            await history.change_to(before.messages)
            return None
        return AppliedEdit("clear_tool_uses", count, saved)

    def _clearable(self, messages: Sequence[Message]) -> tuple[list[_ToolUse], int]:
        """The uses that may be cleared, from the oldest, and the number of all uses.

        The results of the newest step stay whatever `keep` is, since the model has yet to read them.
        """
        calls: dict[str | None, tuple[HistoryCall, int]] = {}
        uses = []
        for position, message in enumerate(messages):
            calls.update((call.id, (call, position)) for call in message.tool_calls)
            if message.role == "tool" and message.call_id in calls:
                uses.append(_ToolUse(*calls[message.call_id], position))
        newest = newest_step(messages)
        older = [use for use in uses[: max(len(uses) - self.keep, 0)] if use.result_position < newest]
        return [use for use in older if use.call.name not in self.excluded_tools], len(uses)

    def _totals(self, history: MeasuredHistory, messages: list[Message], uses: list[_ToolUse]) -> list[int]:
        """The weight of the oldest `uses`, for each number of them."""
        weights = (
            history.weight(messages[use.result_position])
            + (history.count(call_text(use.call)) if self._clears_input(use.call) else 0)
            for use in uses
        )
        return list(accumulate(weights, initial=0))

    def _counts(self, history: MeasuredHistory, totals: list[int], uses: int, max_size: float) -> list[int]:
        """The numbers of uses that are worth clearing: a step apart, and then all that may be cleared."""
        if self.max_uses is None:
            step = max(history.step(int(max_size), 3 / 4), self.min_cleared_tokens)
            return marks(totals, step)[1:]
        *counts, most = marks(range(len(totals)), max(self.max_uses - self.keep + 1, 1))
        return [*(count for count in counts if uses - count <= self.max_uses), most]

    def _cleared(self, messages: Sequence[Message], uses: Sequence[_ToolUse]) -> list[Message]:
        cleared = list(messages)
        emptied: dict[int, set[str | None]] = {}
        for call, call_position, result_position in uses:
            cleared[result_position] = replace(messages[result_position], content=CLEARED)
            if self._clears_input(call):
                emptied.setdefault(call_position, set()).add(call.id)
        for position, ids in emptied.items():
            calls = [
                HistoryCall(call.name, {}, call.id) if call.id in ids else call
                for call in messages[position].tool_calls
            ]
            cleared[position] = replace(messages[position], tool_calls=calls)
        return cleared

    def _clears_input(self, call: HistoryCall) -> bool:
        return self.clears_inputs if isinstance(self.clears_inputs, bool) else call.name in self.clears_inputs


@dataclass(frozen=True, slots=True)
class ClearThinking:
    """Removes the reasoning of all but the last `keep` turns that have any. A loop of calls is one turn."""

    keep: int = 1

    async def apply(self, history: MeasuredHistory) -> AppliedEdit | None:
        messages, turns = await in_thread(self._cleared, history.messages)
        if not turns:
            return None
        size = await _countable_size(history)
        await history.change_to(messages)
        return AppliedEdit("clear_thinking", turns, size - await _countable_size(history))

    def _cleared(self, messages: Sequence[Message]) -> tuple[list[Message], int]:
        """The messages without the older reasoning, and the number of turns that have lost theirs."""
        cleared = list(messages)
        turns, is_counted = 0, False
        for position in reversed(range(len(messages))):
            message = messages[position]
            if message.role == "user":
                is_counted = False
            elif message.reasoning:
                turns, is_counted = turns + (not is_counted), True
                if turns > self.keep:
                    cleared[position] = replace(message, reasoning=None, is_cleared=True)
        return cleared, max(turns - self.keep, 0)


async def _countable_size(history: MeasuredHistory) -> int:
    """The prompt's length or, if that is past what is ever counted, its weight."""
    size = await history.size()
    return int(size) if size < math.inf else await in_thread(history.weight_of, history.messages)
