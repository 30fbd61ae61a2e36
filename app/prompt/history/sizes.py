"""Measure a conversation as it was sent, before anything is copied, masked or rendered.

Only what every template shows can prove that a prompt won't fit the context. Most templates leave out past
reasoning, and any may skip a key that it doesn't know. Those texts only count towards the limit on all
characters.

Reasoning alone never takes a conversation past that limit, and neither does text that is to be truncated.
It gives way to `LEFT_OUT`, and the prompt is refused only if it turns out to need what stood there.
"""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.json import encode as encode_json
from msgspec.structs import replace

from app.json_types import count_marks
from app.prompt.errors import PromptError, PromptTooLong
from app.prompt.limits import MAX_VALUES, PromptLimits, Side
from app.prompt.messages import INSTRUCTION_ROLES, Content, Conversation, Message, TextPart
from app.work import checkpoint

# Random, so that no client can type it.
LEFT_OUT = f"L{secrets.token_hex(10)}"
# Instructions may hold switches for the template, so those of this length are kept through a truncation.
_KEPT_INSTRUCTIONS = 2**16


class Sizes:
    """A conversation's size in characters. `closer` ends the reasoning in an assistant's text."""

    def __init__(self, conversation: Conversation, closer: str) -> None:
        self._conversation = conversation
        self._closer = closer
        self._param = param = conversation.param
        shown = content = reasoning = other = 0
        # Each is a question and its answer, or a call. None takes less than a token.
        self.exchanges = self.calls = 0
        previous = ""
        for message in conversation.messages:
            text = message.content
            size = len(text) if isinstance(text, str) else _length(text)
            content += size
            if message.role == "assistant":
                self.exchanges += previous == "user" and not message.tool_calls
                if not isinstance(text, str) or closer in text:
                    size = _length(self._shown(message))
                reasoning += len(message.reasoning or "")
                for call in message.tool_calls:
                    self.calls += 1
                    arguments = max(self._json_size(call.arguments, param), len(call.arguments_text or ""))
                    other += len(call.name) + len(call.id or "") + arguments
            elif message.reasoning or message.call_id:
                reasoning += len(message.reasoning or "")
                other += len(message.call_id or "")
            if message.name or message.extra:
                other += len(message.name or "") + self._json_size(message.extra, param)
            shown += size
            previous = message.role
        if conversation.tools or conversation.documents or conversation.template_kwargs:
            tools = [
                (tool.name, tool.as_sent or (tool.description, tool.parameters))
                for tool in conversation.tools
            ]
            data = [tools, conversation.documents, conversation.template_kwargs]
            other += self._json_size(data, "tools" if tools else "documents")
        self.shown = shown
        self.total = content + reasoning + other
        self._content, self._reasoning = content, reasoning

    def within(self, limits: PromptLimits, exchange_tokens: int) -> Conversation:
        """The conversation, with no more characters than any may have. Raises if it can't fit.

        `exchange_tokens` is what the template adds to a question and its answer.
        """
        final = self._conversation.messages[-1]
        size = _length(final.content) + len(final.reasoning or "")
        if self._conversation.continue_final_message and size > limits.max_characters // 2:
            limit = limits.max_characters // 2  # It is rendered twice, and is the parser's text too.
            raise PromptTooLong(
                f"{size} characters in the message to continue (none may have more than {limit})"
            )
        if not limits.cut:
            if self.shown > limits.fitting_characters:
                raise limits.too_many_characters(self.shown, or_more=self.shown < self.total)
            # Short of this, it costs little to render them and give the exact count.
            if self.exchanges + self.calls > 256:
                self._check_tokens(self.shown // limits.longest_piece, limits, exchange_tokens)
        if self.total <= limits.max_characters:
            return self._conversation
        messages, content = self._conversation.messages, self._content
        room = limits.max_characters - (self.total - self._reasoning - content)
        if limits.cut and content > room > 0:
            messages = _with_content_cut(messages, min(room, limits.fitting_characters), limits.cut)
            content = min(room, sum(_length(message.content) for message in messages))
        if content > room:
            raise limits.too_many_characters(self.total - self._reasoning)
        return replace(self._conversation, messages=_with_newest_reasoning(messages, room - content))

    def check_tokens(self, count: Callable[[str], int], limits: PromptLimits, exchange_tokens: int) -> None:
        """Raises if the texts alone, each tokenized by itself, are clearly more than the context takes."""
        tokens = 0
        for message in self._conversation.messages:
            for part in self._shown(message):
                # A template may trim a text, and the tokens at its edges may join the template's own.
                tokens += max(count(part.text.strip()) - 2, 0)
                self._check_tokens(tokens, limits, exchange_tokens)

    def _check_tokens(self, text_tokens: int, limits: PromptLimits, exchange_tokens: int) -> None:
        tokens = text_tokens + self.exchanges * exchange_tokens + self.calls
        if tokens > limits.context:
            raise PromptTooLong(f"{tokens} tokens or more")

    def _shown(self, message: Message) -> list[TextPart]:
        """The texts of its content that no template takes for reasoning."""
        parts = [TextPart(message.content)] if isinstance(message.content, str) else message.content or []
        if message.role == "assistant" and any(self._closer in part.text for part in parts):
            return []
        return parts

    def _json_size(self, value: Any, param: str) -> int:
        try:
            encoded = encode_json(value)
        except (TypeError, UnicodeEncodeError):  # Half a surrogate pair.
            return sum(self._walk(value, param))
        except RecursionError:
            raise PromptError("The messages or tools are nested too deeply.", self._param) from None
        if len(encoded) > MAX_VALUES and count_marks(encoded) > MAX_VALUES:
            sum(self._walk(value, param))  # The marks may be in strings.
        return len(encoded)

    def _walk(self, value: Any, param: str) -> Iterator[int]:
        """About the characters of each value in JSON data."""
        waiting, seen = [value], 0
        while waiting:
            value = waiting.pop()
            if isinstance(value, Mapping | list | tuple):
                checkpoint()
                seen += len(value)
                if seen > MAX_VALUES:
                    what = "A message's arguments or keys" if param == self._param else f"The {param}"
                    raise PromptError(f"{what} hold more than {MAX_VALUES} JSON values.", param)
                waiting += value
                if isinstance(value, Mapping):
                    waiting += value.values()
            yield len(value) + 3 if isinstance(value, str) else 2


def _length(content: Content | None) -> int:
    if isinstance(content, str):
        return len(content)
    return sum([len(part.text) for part in content or ()])


def _with_newest_reasoning(messages: Sequence[Message], room: int) -> list[Message]:
    kept = list(messages)
    for position in reversed(range(len(kept))):
        if reasoning := kept[position].reasoning:
            room -= len(reasoning)
            if room < 0:
                kept[position] = replace(kept[position], reasoning=LEFT_OUT)
    return kept


def _with_content_cut(messages: Sequence[Message], room: int, side: Side) -> list[Message]:
    """With `room` characters of content, at the end that is not `side`."""
    order = -1 if side == "left" else 1
    kept = []
    for message in messages[::order]:
        size = _length(message.content)
        if size > max(room, 0) and (message.role not in INSTRUCTION_ROLES or size > _KEPT_INSTRUCTIONS):
            message = replace(message, content=_cut(message.content, room, side))
        room -= size
        kept.append(message)
    return kept[::order]


def _cut(content: Content | None, room: int, side: Side) -> Content:
    if isinstance(content, str):
        if room <= 0:
            return LEFT_OUT
        return LEFT_OUT + content[-room:] if side == "left" else content[:room] + LEFT_OUT
    order = -1 if side == "left" else 1
    parts = []
    for part in (content or [])[::order]:
        parts.append(part if len(part.text) <= room else TextPart(str(_cut(part.text, room, side))))
        room -= len(part.text)
        if room < 0:
            break
    return parts[::order]
