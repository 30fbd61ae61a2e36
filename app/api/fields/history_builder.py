"""Build typed messages from the items or blocks in which a protocol sends a history."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from msgspec import Raw
from msgspec.structs import replace
from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator

from app.api import limits
from app.api.fields.content_parts import ContentReader, as_lines
from app.api.fields.request_body import RequestBody
from app.context.compaction import Compaction
from app.decoding import decode_arguments
from app.errors import ApiError
from app.generation.delta import fallback_content
from app.prompt import Content, HistoryCall, MediaPart, Message, Part, Role, TextPart, Tool
from app.prompt.chat_messages import RAW_ARGUMENTS
from app.prompt.prompt_writer import call_ids
from app.work import checkpoint

_BILLING_LINE = re.compile(r"\s*+x-anthropic-billing-header:.*\n*")
_EMPTY = ("", [TextPart("")])
Item = TypeVar("Item")
ExactHistoryField = Annotated[
    bool | None, Field(description="Give the replies in the history the ids that were sampled for them.")
]


class HistoryBuilder:
    """Collects messages, reasoning, calls and results, in the order sent, into the messages of a prompt.

    All that the assistant writes between two other messages is one turn, as it was when generated.
    """

    def __init__(self, param: str) -> None:
        self._param = param
        self._results = 0
        self._messages: list[Message] = []
        self._open_turn: _AssistantTurn | None = None
        self._roleless: list[Part] = []
        # The latest compaction, with the names of the tools that it loads, and the messages before it.
        self._compaction: tuple[Compaction, Sequence[str]] | None = None
        self._compacted: list[Message] = []

    def copy(self) -> Self:
        history = copy(self)
        history._messages = self._messages.copy()
        history._open_turn = self._open_turn.copy() if self._open_turn else None
        history._roleless = self._roleless.copy()
        history._compacted = self._compacted.copy()
        return history

    def add(self, message: Message) -> None:
        """Add a whole message, as chat sends them."""
        self._messages.append(message)

    def add_content(self, role: Role, content: Content, loaded_tools: Sequence[Tool | str] = ()) -> None:
        """Add a message. The assistant's content joins its open turn. Only instructions load tools."""
        if role == "assistant":
            self._assistant_turn().add(content)
        else:
            self._close_turn()
            self._flush_roleless()
            self._messages.append(Message(role, content, loaded_tools=tuple(loaded_tools)))

    def add_roleless(self, parts: list[Part]) -> None:
        """Add content that has no role, as a user message.

        It is held back while it would separate reasoning or a result from its call.
        """
        turn = self._open_turn
        if turn and turn.parts and not turn.calls:
            self._close_turn()
        self._roleless += parts

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant_turn().add_reasoning(text)

    def mark_unfinished(self) -> None:
        """Note that the assistant's last item is unfinished, so that its continuation joins it directly."""
        if self._open_turn:
            self._open_turn.unfinished = self._open_turn.latest

    def add_call(self, call: HistoryCall) -> None:
        calls = self._assistant_turn().calls
        if len(calls) == limits.MAX_PARTS:
            raise ApiError(f"A turn takes at most {limits.MAX_PARTS} calls.", param=self._param)
        calls.append(call)

    def add_result(
        self, call_id: str | None, content: Content, loaded_tools: Sequence[Tool | str] = ()
    ) -> None:
        self._results += 1
        if self._results > limits.MAX_RESULTS:
            raise ApiError(f"A history takes at most {limits.MAX_RESULTS} tool results.", param=self._param)
        self._close_turn()
        self._messages.append(Message("tool", content, call_id=call_id, loaded_tools=tuple(loaded_tools)))

    def add_compaction(self, compaction: Compaction, loaded_tools: Sequence[str]) -> None:
        """Let a compaction stand for all that has been added so far."""
        self._close_turn()
        self._flush_roleless()
        self._compacted += self._messages
        self._compaction, self._messages = (compaction, loaded_tools), []

    @property
    def compacted_call_ids(self) -> frozenset[str]:
        return frozenset(call_ids(self._compacted))

    def ends_in_result(self) -> bool:
        return self._open_turn is None and bool(self._messages) and self._messages[-1].role == "tool"

    def add_to_result(self, parts: list[Part]) -> None:
        """Append text to the last message, which must be a tool result."""
        if parts:
            result = self._messages[-1]
            content = as_lines([result.content or "", *(part.text for part in parts)], "\n\n")
            self._messages[-1] = replace(result, content=content)

    def finish(self) -> list[Message]:
        """Close what is open, and return all the messages."""
        self._close_turn()
        self._flush_roleless()
        if self._compaction is None:
            return self._messages
        compaction, loaded_tools = self._compaction
        loading = [Message("system", "", loaded_tools=loaded_tools)] if loaded_tools else []
        return [*loading, *compaction.in_place_of(self._compacted), *self._messages]

    def _flush_roleless(self) -> None:
        if self._roleless:
            self._messages.append(Message("user", self._roleless))
            self._roleless = []

    def _assistant_turn(self) -> "_AssistantTurn":
        if self._open_turn is None:
            self._flush_roleless()
            self._open_turn = _AssistantTurn()
        return self._open_turn

    def _close_turn(self) -> None:
        if self._open_turn is not None:
            self._messages.append(self._open_turn.message())
            self._open_turn = None


@dataclass(slots=True)
class _ReadState:
    """All that has been made of a history's first `count` items."""

    history: HistoryBuilder
    reader: ContentReader
    count: int

    def copy(self) -> "_ReadState":
        return _ReadState(self.history.copy(), self.reader.copy(), self.count)


@dataclass(slots=True)
class CachedHistory:
    """The beginning of a history, as it is cached for the next request. Requests share it."""

    sent: list[Raw]
    validated: list[Any]
    marks: int
    """The brackets and commas in their JSON."""
    state: _ReadState | None = None
    """What has been made of them, or of fewer. It is only ever copied or replaced."""


class HistoryBody(RequestBody):
    """A request that has a history and tools. Each protocol gives them their types."""

    history_field: ClassVar[str] = "messages"

    tools: Any = None
    exact_history: ExactHistoryField = None

    @cached_property
    def cached_history(self) -> CachedHistory | None:
        """The beginning of the history, if `parse_resent` has it in its cache."""
        return None


def read_history(
    items: Sequence[Item],
    read_item: Callable[[Item, int, HistoryBuilder, ContentReader], None],
    param: str,
    reader: ContentReader,
    known: CachedHistory | None = None,
) -> list[Message]:
    """Read a history into messages, and skip the work for a cached beginning.

    `read_item` takes an item and its position. `items` must begin with the `known` ones.
    """
    state = _ReadState(HistoryBuilder(param), ContentReader(), 0)
    if known and known.state:
        state = known.state.copy()
    for at in range(state.count, len(items)):
        checkpoint()
        if known and at == len(known.validated):
            state.count = at
            known.state = state.copy()
        read_item(items[at], at, state.history, state.reader)
    reader.add(state.reader, param)
    reader.compacted_call_ids = state.history.compacted_call_ids
    return state.history.finish()


def only_known_types(is_known: Callable[[str], bool]) -> WrapValidator:
    """A validator that checks an item only if its `type` is known.

    Any other item passes as it is, since it may use our keys for other things.
    """

    def validate(item: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(item, dict):
            kind = item.get("type")
            if kind and isinstance(kind, str) and not is_known(kind):
                return item
        return handler(item)

    return WrapValidator(validate)


def without_billing_line(instructions: str) -> str:
    """Instructions without Claude Code's first line, which a gateway from Messages to chat passes on too.

    It has a hash that changes with each request, so nothing after it would be cached.
    """
    line = _BILLING_LINE.match(instructions)
    return instructions[line.end() :] if line else instructions


def read_call(call_id: str | None, name: str, arguments: Any) -> HistoryCall:
    """Make a past call of what the client sent.

    Arguments may be an object or its JSON text. A model may have written anything, so none are refused.

    A text has been weighed by `ContentReader.arguments`.
    """
    if isinstance(arguments, dict):
        return HistoryCall(name, arguments, call_id)
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    if text.strip() in ("", "null"):
        return HistoryCall(name, {}, call_id)
    values = decode_arguments(text)
    if values is None:
        values = {RAW_ARGUMENTS: text}
    return HistoryCall(name, values, call_id, arguments_text=text)


def required_string(item: Mapping[str, Any], key: str, where: str) -> str:
    """Get a string that only some types of item need, which their shared model can't require."""
    value = item.get(key)
    if not isinstance(value, str):
        raise ApiError(f"{where}.{key} is needed, as a string.", param=f"{where}.{key}")
    return value


class _Continuation(TextPart, frozen=True):
    """Text that goes on where the part before it was cut."""


class _AssistantTurn:
    """The reasoning, content and calls of the assistant message that is being collected."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.calls: list[HistoryCall] = []
        self._reasoning: list[str] = []
        # What the latest item added to, and the same again if that item is unfinished.
        self.latest: Literal["text", "reasoning"] | None = None
        self.unfinished: Literal["text", "reasoning"] | None = None

    def copy(self) -> "_AssistantTurn":
        turn = copy(self)
        turn.parts, turn._reasoning, turn.calls = self.parts.copy(), self._reasoning.copy(), self.calls.copy()
        return turn

    def add(self, content: Content) -> None:
        if content in _EMPTY or not content:
            return
        first, *rest = [TextPart(content)] if isinstance(content, str) else content
        if (
            self.unfinished == "text"
            and type(first) is TextPart
            and not isinstance(self.parts[-1], MediaPart)
        ):
            first = _Continuation(first.text)
        self.parts += [first, *rest]
        self.latest, self.unfinished = "text", None

    def add_reasoning(self, text: str) -> None:
        if (
            self.unfinished == "text"
            and self._reasoning
            and self.parts[-1].text == fallback_content(self._reasoning[-1])
        ):
            self.parts.pop()  # It was the reasoning that was cut, and this goes on with it.
        elif self._reasoning and self.unfinished != "reasoning":
            self._reasoning.append("\n")
        self._reasoning.append(text)
        self.latest, self.unfinished = "reasoning", None

    def message(self) -> Message:
        runs: list[list[Part]] = []
        for part in self.parts:
            if isinstance(part, _Continuation):
                runs[-1].append(part)
            else:
                runs.append([part])
        parts = [TextPart("".join(part.text for part in run)) if run[1:] else run[0] for run in runs]
        return Message("assistant", parts or "", "".join(self._reasoning) or None, tuple(self.calls))
