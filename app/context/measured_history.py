"""A history with its size, and the search for the least change that makes it small enough.

The server keeps nothing between two requests, yet the engine's prefix cache holds only while their prompts
begin alike. So a history is not trimmed by just as much as it must be, which would be more at each turn. Its
messages are weighed, and marks are set at every multiple of a large step, counted from the start. Those
marks stay where they are as the history grows. The first mark is taken at which the prompt is small enough,
and that is the same one, in any process, until the history has grown by another step.

A weight is an estimate, which depends on its message alone. A size is exact, and takes a rendering.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from app.cache import SharedCache
from app.json_types import json_text
from app.prompt import Conversation, HistoryCall, MediaPart, Message, PromptBuilder, text_of
from app.prompt.chat_messages import opening_length
from app.prompt.prompt_writer import call_ids
from app.work import checkpoint, in_thread

# About what templates write around a message and around a call, and what an image takes.
_MESSAGE_TOKENS = 6
_CALL_TOKENS = 12
_MEDIA_TOKENS = 512
_COUNTED_AT_ONCE = 2**15
_CACHE_ENTRY_BYTES = 400
# A step is a whole number of such parts of its limit, so that a tool more or less seldom moves the marks.
_STEP_PARTS = 16
# Anthropic's default triggers are shares of this. A smaller context gets the same shares.
_ANTHROPIC_CONTEXT = 200_000

_counts = SharedCache[int]()


@dataclass(slots=True, kw_only=True)
class MeasuredHistory:
    """One request's conversation while it is being edited."""

    conversation: Conversation
    max_model_len: int
    # The request's limit on its output.
    max_tokens: int | None
    prompts: PromptBuilder
    # The caller's own part of the caches.
    scope: str
    # Gives the length of a conversation's prompt, which is infinite if that is too long to be counted.
    measure: Callable[[Conversation], Awaitable[float]]
    # Whether the request has a trigger that the context has no room for.
    has_lowered_trigger: bool = False
    _size: float | None = field(default=None, init=False)

    @property
    def messages(self) -> Sequence[Message]:
        return self.conversation.messages

    @property
    def budget(self) -> int:
        """The most tokens that a prompt should have, so that the reply has room."""
        context = self.max_model_len
        return context - min(self.max_tokens or context // 8, context // 4)

    def trigger(self, asked: int | None, *, default_share: float) -> int:
        """The size past which an edit is due: at most the budget, and by default a share of the context."""
        if asked is None:
            return min(int(min(self.max_model_len, _ANTHROPIC_CONTEXT) * default_share), self.budget)
        self.has_lowered_trigger |= asked > self.budget
        return min(asked, self.budget)

    async def size(self) -> float:
        """The length of the prompt as the history is now."""
        if self._size is None:
            self._size = await self.measure(self.conversation)
        return self._size

    def having(self, messages: Sequence[Message]) -> Conversation:
        """The conversation with other messages. A new call will not get the id of one that is gone."""
        conversation = self.conversation
        dropped = conversation.dropped_call_ids | call_ids(conversation.messages)
        return replace(conversation, messages=messages, dropped_call_ids=dropped)

    async def size_with(self, messages: Sequence[Message]) -> float:
        return await self.measure(replace(self.conversation, messages=messages))

    async def change_to(self, messages: Sequence[Message], size: float | None = None) -> None:
        """Replace the messages. `size` is that of the result, if it is known."""
        self.conversation, self._size = await in_thread(self.having, messages), size

    async def take_least(
        self,
        amounts: Sequence[int],
        edited: Callable[[int], Sequence[Message]],
        max_size: float,
        guess: int,
    ) -> int:
        """Make the least edit that gives a prompt of at most `max_size`, or else the greatest.

        `edited` gives the messages for one of the rising `amounts`. The search begins at the index `guess`.
        Returns the amount that was taken.
        """
        sizes: dict[int, float] = {}

        async def is_enough(index: int) -> bool:
            sizes[index] = await self.size_with(await in_thread(edited, amounts[index]))
            return sizes[index] <= max_size

        index = await first_where(is_enough, len(amounts), guess)
        if amounts[index]:
            await self.change_to(await in_thread(edited, amounts[index]), sizes.get(index))
        return amounts[index]

    # These take time that grows with the history, so they are called in a thread.

    def step(self, limit: int, share: float) -> int:
        """About `share` of the tokens that instructions and tools leave of `limit`."""
        part = max(limit // _STEP_PARTS, 1)
        return max(round((limit - self.fixed_weight()) * share / part), 1) * part

    def fixed_weight(self) -> int:
        """The weight of what no edit touches: the opening instructions and the tools."""
        tools = [(tool.name, tool.description, tool.parameters) for tool in self.conversation.tools]
        opening = self.messages[: opening_length(self.messages)]
        return self.weight_of(opening) + sum(self.count(json_text(tool)) for tool in tools)

    def weight_of(self, messages: Iterable[Message]) -> int:
        return sum(map(self.weight, messages))

    def weight(self, message: Message) -> int:
        """About the tokens that a message takes in a prompt."""
        texts = [text_of(message.content), message.reasoning or "", *map(call_text, message.tool_calls)]
        parts = message.content if isinstance(message.content, list) else ()
        media = sum(isinstance(part, MediaPart) for part in parts)
        markup = _MESSAGE_TOKENS + _CALL_TOKENS * len(message.tool_calls) + _MEDIA_TOKENS * media
        return markup + self.count("".join(texts))

    def count(self, text: str) -> int:
        """The tokens of a text by itself. An agent sends the same texts at each turn, so this is cached."""
        checkpoint()
        key = (self.prompts, self.scope, len(text), hash(text))
        if (tokens := _counts.get(key)) is None:
            tokens = 0
            for start in range(0, len(text), _COUNTED_AT_ONCE):
                checkpoint()
                tokens += len(self.prompts.encode(text[start : start + _COUNTED_AT_ONCE], False))
            _counts.put(key, tokens, _CACHE_ENTRY_BYTES)
        return tokens


def call_text(call: HistoryCall) -> str:
    return f"{call.name}({call.arguments_text or json_text(call.arguments)})"


def marks(totals: Sequence[int], step: int) -> list[int]:
    """The indexes at which rising `totals` first reach each multiple of `step`, and the last index."""
    found, passed = [], -1
    for index, total in enumerate(totals):
        if total // step > passed or index == len(totals) - 1:
            found.append(index)
            passed = total // step
    return found


async def first_where(holds: Callable[[int], Awaitable[bool]], count: int, guess: int) -> int:
    """The first index of `count` from which on a condition holds. The last is taken without a test.

    Each test renders a prompt, so the search widens from a guess, which is seldom off by more than one.
    """
    low, high = 0, count - 1
    index, stride = min(guess, high - 1), 1
    while low < high:
        if not low <= index < high:
            index = (low + high) // 2
        if await holds(index):
            high, index = index, index - stride
        else:
            low, index = index + 1, index + stride
        stride *= 2
    return low
