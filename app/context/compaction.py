"""Compaction: the model writes a summary, which then stands for the history.

The summary is asked for in one more message after the history, with the same instructions and tools, so the
engine has most of that prompt in its cache. A history that is too long for this is read in parts, each with
the summary of those before it. These later parts go without instructions and tools, which would only take
their room.

The summary covers the whole history, so that nothing is lost to a client that keeps only its text. But a
question is better answered from its own words, so the newest turn is also kept as it is, where there is room.
"""

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from msgspec.structs import replace

from app.context.measured_history import MeasuredHistory, call_text, first_where
from app.context.turns import (
    cut_before,
    cut_points,
    instructions_in,
    is_instruction,
    newest_step,
    said,
    with_summary,
)
from app.errors import ApiError
from app.prompt import Conversation, MediaPart, Message, Part, TextPart
from app.prompt.chat_messages import opening_length
from app.work import in_thread

# Small models follow a short request, and lose the oldest facts unless they are asked to begin with those.
SUMMARY_REQUEST = "Summarize the conversation above"
_FIRST_REQUEST = (
    f"{SUMMARY_REQUEST} as a list of notes, from the first message on. Keep all facts, names, numbers and "
    "paths, the user's requests, the work done and the work left. Use at most {words} words and no tools."
)
_SECOND_REQUEST = (
    "Without calling tools, and in at most {words} words, write a summary that can replace the messages "
    "above: what the user said and asked for, what was done, and what is left to do. Keep all facts, names "
    f"and numbers. {SUMMARY_REQUEST}."
)
_MAX_SUMMARY_ROOM = 2**13
_MAX_WORDS = 1500


def summary_room(max_model_len: int) -> int:
    """The tokens that a prompt must leave for a summary, and for the reasoning before it."""
    return min(max_model_len // 8, _MAX_SUMMARY_ROOM)


class UnusableSummary(ApiError):
    """The model wrote too much, or went on with its task. It may do better if it is asked otherwise."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Compact:
    """A request's wish for compaction."""

    # Compact now, and not only when the prompt has more than `max_tokens`.
    is_forced: bool = False
    max_tokens: int | None = None
    # Whether the model goes on to its reply after the summary.
    answers: bool = True
    # The client's words, in place of our request for a summary, or after it.
    own_request: str = ""
    more_instructions: str = ""


@dataclass(frozen=True, slots=True)
class Compaction:
    """What stands for a history in later requests."""

    summary: str
    # Its instructions, and the messages that follow the summary as they are.
    kept: Sequence[Message]
    # Whether the client chooses by itself which of the user's messages to keep, and sends them before it.
    follows_questions: bool = False

    def in_place_of(self, earlier: Sequence[Message]) -> list[Message]:
        """The messages that a prompt gets for this and for all that the client has sent before it.

        Instructions that the client still opens with win over the kept ones, since it may have changed them.
        """
        earlier = [each for each in earlier if each.content or not is_instruction(each)]
        own, sent = instructions_in(self.kept), instructions_in(earlier)
        if not opening_length(earlier):
            sent = instructions_in([*own, *sent])
        rest = [message for message in self.kept if not is_instruction(message)]
        if self.follows_questions and all(message.role != "assistant" for message in earlier):
            questions = [each for each in earlier if each.role == "user" and not each.is_summary]
            return [*sent, *questions, *with_summary(rest, self.summary)]
        is_unchanged = list(map(said, sent)) == list(map(said, own))
        return with_summary(self.kept if is_unchanged else [*sent, *rest], self.summary)


class Compactor:
    """Makes the prompts for one history's summary, and the conversation that goes on from it."""

    def __init__(self, history: MeasuredHistory, wish: Compact) -> None:
        self.wish = wish
        self.room = summary_room(history.max_model_len)
        self._history = history
        self._trigger = history.trigger(wish.max_tokens, default_share=3 / 4)
        # Without a reply to come, a last message of the assistant's is one like any other.
        self._is_prefilled = history.conversation.continue_final_message and not wish.is_forced
        self._past = history.messages[: -1 if self._is_prefilled else None]

    async def is_due(self) -> bool:
        if opening_length(self._past) < len(self._past):
            return self.wish.is_forced or await self._history.size() > self._trigger
        if self.wish.is_forced:
            message = "There is nothing to compact: the conversation has only instructions."
            raise ApiError(message, param=self._history.conversation.param)
        return False

    def outline(self) -> Conversation:
        """The shortest conversation that can come of it. A request that fails with this fails with any."""
        return self._going_on(self._least_kept(), "")

    async def summarize(self, write: Callable[[Conversation], Awaitable[str]]) -> str:
        """Have `write` answer each request for a summary, and return the last answer."""
        history, start = self._history, opening_length(self._past)
        pieces, totals = await in_thread(self._pieces, self._past[start:])

        async def summary_of(messages: Sequence[Message], *, has_tools: bool) -> str:
            try:
                return await write(self._asking(messages, has_tools=has_tools))
            except UnusableSummary:
                return await write(self._asking(messages, has_tools=False, is_second=True))

        if totals[-1] <= 2 * history.max_model_len and await self._fits(self._past, has_tools=True):
            return await summary_of(self._past, has_tools=True)
        summary, done = "", 0
        part, end = await self._next_part(self._past[:start], pieces, totals, 0, has_tools=True)
        if await self._fits(part, has_tools=True):
            summary, done = await summary_of(part, has_tools=True), end
        while done < len(pieces):
            before = with_summary([], summary) if done else []
            part, done = await self._next_part(before, pieces, totals, done, has_tools=False)
            summary = await summary_of(part, has_tools=False)
        return summary

    async def finish(self, summary: str) -> tuple[Compaction, Conversation]:
        """What later requests get, and the conversation that this one's reply continues."""
        history = self._history
        least = await in_thread(self._least_kept)
        kept = carried = least
        if not self.wish.is_forced:
            newest, is_light = await in_thread(self._newest_turn)
            if await history.size_with(with_summary(newest, summary)) <= history.budget:
                # After a pause, it is the next request that answers the question.
                awaits_answer = not self.wish.answers and newest_step(newest) == len(newest)
                kept, carried = newest, newest if is_light or awaits_answer else least
        return Compaction(summary, carried), await in_thread(self._going_on, kept, summary)

    def _going_on(self, kept: Sequence[Message], summary: str) -> Conversation:
        conversation = self._history.having(with_summary(kept, summary))
        return replace(conversation, continue_final_message=self._is_prefilled)

    def _least_kept(self) -> list[Message]:
        """The instructions, and what the next message continues: a prefill, or calls that await results."""
        messages = self._history.messages
        last = messages[newest_step(messages) :]
        results = sum(message.role == "tool" for message in last)
        awaits_results = bool(last) and results < len(last[0].tool_calls)
        if self._is_prefilled or (awaits_results and all(message.role != "user" for message in last)):
            return [*instructions_in(messages[: -len(last)]), *last]
        return instructions_in(messages)

    def _newest_turn(self) -> tuple[list[Message], bool]:
        """The history from its last cut point, and whether that leaves many turns until the next summary."""
        history, messages = self._history, self._history.messages
        point = max(cut_points(messages, prefilled=self._is_prefilled), default=0)
        kept = [message for message in cut_before(messages, point) if not message.is_summary]
        weight = history.weight_of(message for message in kept if not is_instruction(message))
        return kept, weight <= (self._trigger - history.fixed_weight()) / 2

    def _asking(
        self, messages: Sequence[Message], *, has_tools: bool, is_second: bool = False
    ) -> Conversation:
        """A conversation of these messages and the request for their summary."""
        words = min(self.room // 2, _MAX_WORDS)
        ours = _SECOND_REQUEST.format(words=words // 2) if is_second else _FIRST_REQUEST.format(words=words)
        request = self.wish.own_request or ours
        conversation = self._history.conversation
        return replace(
            conversation,
            messages=[*messages, Message("user", f"{request}\n\n{self.wish.more_instructions}".strip())],
            tools=conversation.tools if has_tools else (),
            continue_final_message=False,
        )

    async def _fits(self, messages: Sequence[Message], *, has_tools: bool) -> bool:
        size = await self._history.measure(self._asking(messages, has_tools=has_tools))
        return size <= self._history.max_model_len - self.room

    async def _next_part(
        self,
        before: Sequence[Message],
        pieces: list[Sequence[Message]],
        totals: list[int],
        start: int,
        *,
        has_tools: bool,
    ) -> tuple[list[Message], int]:
        """`before` and as many pieces from `start` on as fit, but at least one; and the next piece."""
        history, ends = self._history, range(len(pieces), start, -1)

        def part(index: int) -> list[Message]:
            return [*before, *(message for piece in pieces[start : ends[index]] for message in piece)]

        async def fits(index: int) -> bool:
            return await self._fits(part(index), has_tools=has_tools)

        taken = await in_thread(history.fixed_weight) if has_tools else self.room
        likely_end = bisect_left(totals, totals[start] + history.max_model_len - self.room - taken) - 1
        index = await first_where(fits, len(ends), len(pieces) - likely_end)
        return part(index), ends[index]

    def _pieces(self, messages: Sequence[Message]) -> tuple[list[Sequence[Message]], list[int]]:
        """The history in pieces of which any fits into a part, and the weight before each and after all."""
        history = self._history
        max_weight = history.max_model_len // 4
        pieces: list[Sequence[Message]] = []
        for start, end in pairwise([0, *cut_points(messages), len(messages)]):
            if history.weight_of(messages[start:end]) <= max_weight:
                pieces.append(messages[start:end])
            else:
                pieces += [[piece] for each in messages[start:end] for piece in self._split(each, max_weight)]
        return pieces, list(accumulate(map(history.weight_of, pieces), initial=0))

    def _split(self, message: Message, max_weight: int) -> Iterator[Message]:
        """The message or, if it is too heavy, messages of its role with its content and its calls as text."""
        if self._history.weight(message) <= max_weight:
            yield message
            return
        content = message.content or []
        parts: list[Part] = [TextPart(content)] if isinstance(content, str) else content
        for part in [*parts, *(TextPart(f"I called {call_text(call)}") for call in message.tool_calls)]:
            if isinstance(part, MediaPart):
                yield Message(message.role, [part], call_id=message.call_id)
            else:
                for text in self._slices(part.text, max_weight):
                    yield Message(message.role, text, call_id=message.call_id)

    def _slices(self, text: str, max_tokens: int) -> Iterator[str]:
        """A text in slices of at most `max_tokens`, each ending with a line or a word if it can."""
        start = 0
        while start < len(text):
            length = 4 * max_tokens
            while length > 1 and self._history.count(text[start : start + length]) > max_tokens:
                length //= 2
            end = start + length
            if end < len(text):
                half = start + length // 2
                end = text.rfind("\n", half, end) + 1 or text.rfind(" ", half, end) + 1 or end
            yield text[start:end]
            start = end
