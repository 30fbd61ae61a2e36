"""The bounds on making one prompt.

Sizes are checked from the cheapest to the dearest: the raw texts (`ConversationSizes`), their escapes, the
template's output as it is written, and the tokens as they are made. Each step stops at the first excess.

A template is a program, and many are quadratic in the messages, so no size bounds their time. They run under
a `RenderLimiter`, on which each round of their loops is a `count_step`.

Only what every template shows can prove that a prompt won't fit the context. Most templates leave out past
reasoning, and any may skip a key that it doesn't know. Those texts only count towards the limit on all
characters.

Reasoning alone never takes a conversation past that limit, and neither does text that is to be truncated.
It gives way to `LEFT_OUT`, and the prompt is refused only if it turns out to need what stood there.
"""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Self

from msgspec.json import encode as encode_json
from msgspec.structs import replace

from app.errors import CONTEXT_OVERFLOW
from app.json_types import count_marks
from app.prompt.chat_messages import INSTRUCTION_ROLES, Content, Conversation, Message, TextPart
from app.work import checkpoint

Side = Literal["left", "right"]

# Seven for each token of a context of a million. One emoji makes Python keep four bytes for every character
# of a text, and a template has several copies of it at once.
MAX_CHARACTERS = 7 * 2**20
# For the routes that count a prompt whether or not it fits.
MAX_COUNTED_TOKENS = 2**21
# JSON values in one call's arguments, in one message's other keys, or in all the tools and documents. Writing
# them is one call that keeps the interpreter's lock.
MAX_VALUES = 2**18
# CPU time for one prompt's text. In a thread it grows with the texts, since some templates search the whole
# history for each result: 2,000 steps of an agent would take them 18 s, and have a million characters.
MIN_SECONDS, SECONDS_PER_CHARACTER, MAX_SECONDS = 5.0, 50e-6, 120.0
MAX_SECONDS_ON_LOOP = 0.025

# Up to here a refusal can say just how many tokens there are, by which a client knows how much to cut.
_EXACT_TOKENS = 2**18
_USUAL_BODY_BYTES = 2**25
_STEPS_PER_CHECK = 32
# Past this many, it pays to find out whether the prompt can fit at all.
_MANY_STEPS = 2**17

# Stands for a text that was too long to render. It is random, so that no client can type it.
LEFT_OUT = f"L{secrets.token_hex(10)}"
# Instructions may hold switches for the template, so those of this length are kept through a truncation.
_KEPT_INSTRUCTIONS = 2**16


class PromptError(Exception):
    """The input can't become a prompt. `param` names the request field at fault."""

    code: str | None = None

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class PromptTooLong(PromptError):
    """The prompt can't fit. `size` is how long it is known to be, as in "9000000 characters".

    If that counts tokens, `tokens` is the least that it has.
    """

    code: str | None = CONTEXT_OVERFLOW

    def __init__(self, size: str, tokens: int = 0) -> None:
        super().__init__(f"The prompt is too long: it has {size}.")
        self.size = size
        self.tokens = tokens


class TooMuchWork(Exception):
    """The prompt needs more rendering, tokenizing or fitting of tools than the event loop has time for."""


@dataclass(frozen=True, slots=True)
class PromptLimits:
    """How large one prompt may get before it is refused with `PromptTooLong`, or cut."""

    max_characters: int = MAX_CHARACTERS
    max_tokens: int = MAX_COUNTED_TOKENS
    # The bytes of the longest token.
    longest_piece: int = MAX_CHARACTERS
    # The tokens that the caller has a use for. It refuses or truncates a longer prompt itself.
    context: int = MAX_COUNTED_TOKENS
    # The side from which an excess is taken away, in place of a refusal, and the tokens that are to be left.
    cut: Side | None = None
    keep: int = 0

    @classmethod
    def of(cls, max_body_bytes: int, longest_piece: int, context: int, keep: int | None, side: Side) -> Self:
        """The limits for one request, whose `truncate_prompt_tokens` is `keep`. They grow with bodies."""
        max_characters = MAX_CHARACTERS * max(max_body_bytes, _USUAL_BODY_BYTES) // _USUAL_BODY_BYTES
        max_tokens = max(_EXACT_TOKENS, context, min(2 * context, MAX_COUNTED_TOKENS))
        if keep is None:
            return cls(max_characters, max_tokens, longest_piece, context)
        return cls(
            max_characters, max_tokens, longest_piece, context, side, keep if 0 < keep < context else context
        )

    @property
    def fitting_characters(self) -> int:
        """The length beyond which a text can't fit, however it is tokenized."""
        # A WordPiece tokenizer drops white space, so even a short context may take this many.
        return min(max(self.context * self.longest_piece, 2**16), self.max_characters)

    def fitted(self, text: str, extra: int = 0) -> str:
        """Refuse or cut a text that is not worth tokenizing whole. `extra` characters of it don't count."""
        longest = self.fitting_characters + extra
        if len(text) <= longest:
            return text
        if not self.cut:
            raise self.too_many_characters(len(text))
        return text[-longest:] if self.cut == "left" else text[:longest]

    def too_many_characters(self, count: int, *, or_more: bool = False) -> PromptTooLong:
        size = f"{count} characters{' or more' if or_more else ''}"
        if count > self.max_characters:
            size += f" (no prompt may have more than {self.max_characters})"
        return PromptTooLong(size)


DEFAULT_LIMITS = PromptLimits()


class _Stopped(BaseException):
    """Carries `error` out of a rendering. Any `Exception` would pass for the template's refusal."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class RenderLimiter:
    """Stops the rendering of one prompt when it takes too much time or space.

    `check_fit` is called once, if the steps become many. It raises if the prompt can't fit anyway.
    """

    def __init__(
        self, limits: PromptLimits, characters: int, param: str | None, *, on_loop: bool = False
    ) -> None:
        self.check_fit: Callable[[], None] | None = None
        # A quarter more than the texts may have, for the template's own text and the escapes.
        self.max_output = limits.max_characters * 5 // 4
        self.steps = 0
        self._room_for_escapes = self.max_output - characters
        self._limits = limits
        self._param = param
        self._on_loop = on_loop
        self._seconds = min(MIN_SECONDS + characters * SECONDS_PER_CHARACTER, MAX_SECONDS)
        self._deadline = time.thread_time() + (MAX_SECONDS_ON_LOOP if on_loop else self._seconds)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make this the current limiter, and raise the error with which it stops the rendering."""
        token = _LIMITER.set(self)
        try:
            yield
        except _Stopped as stopped:
            raise stopped.error from None
        finally:
            _LIMITER.reset(token)

    def check(self) -> None:
        """Stop the rendering if its client has left, its time is up, or the prompt can't fit."""
        checkpoint()
        if time.thread_time() > self._deadline:
            if self._on_loop:
                raise _Stopped(TooMuchWork())
            message = f"The chat template takes more than {self._seconds:.0f} seconds for this request."
            error = PromptError(f"{message} Send fewer messages or tools.", self._param)
            error.code = PromptTooLong.code  # At this, agents compact their history.
            raise _Stopped(error)
        if self.check_fit and self.steps > _MANY_STEPS:
            check_fit, self.check_fit = self.check_fit, None
            try:
                check_fit()
            except PromptError as error:
                raise _Stopped(error) from None

    def leave_loop(self) -> None:
        """Have the prompt made again in a thread, if it is being made on the event loop."""
        if self._on_loop:
            raise _Stopped(TooMuchWork())

    def add_escapes(self, characters: int) -> None:
        """Count the characters that escaping has added."""
        self._room_for_escapes -= characters
        if self._room_for_escapes < 0:
            self.overflow()

    def overflow(self) -> NoReturn:
        limit = self._limits.max_characters
        raise _Stopped(PromptTooLong(f"more than {limit} characters, with its markup and escapes"))


_LIMITER = ContextVar[RenderLimiter | None]("limiter", default=None)
# None for the samples at start-up.
current_limiter = _LIMITER.get


def count_step(*_: object) -> None:
    """Count a small piece of work, and stop the prompt if its time is up or its client has left."""
    if limiter := _LIMITER.get():
        limiter.steps += 1
        if not limiter.steps % _STEPS_PER_CHECK:
            limiter.check()


class ConversationSizes:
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
            if message.loaded_tools:
                other += self._json_size(message.loaded_tools, "tools")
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
            raise PromptTooLong(f"{tokens} tokens or more", tokens)

    def _shown(self, message: Message) -> list[TextPart]:
        """The texts of its content that no template takes for reasoning."""
        parts = [TextPart(message.content)] if isinstance(message.content, str) else message.content or []
        if message.role == "assistant" and any(self._closer in part.text for part in parts):
            return []
        return parts

    def _json_size(self, value: Any, param: str) -> int:
        try:
            encoded = encode_json(value)
        except TypeError:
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
    """The messages with the newest `room` characters of reasoning, and `LEFT_OUT` for the rest."""
    kept = list(messages)
    for position in reversed(range(len(kept))):
        if reasoning := kept[position].reasoning:
            room -= len(reasoning)
            if room < 0:
                kept[position] = replace(kept[position], reasoning=LEFT_OUT)
    return kept


def _with_content_cut(messages: Sequence[Message], room: int, side: Side) -> list[Message]:
    """The messages with `room` characters of content, at the end that is not `side`."""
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
