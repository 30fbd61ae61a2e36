"""The input items of a Responses request, as the core's messages."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

from typing_extensions import TypedDict

from app.api import limits
from app.api.fields.content import ContentReader, as_lines, refuse_malformed
from app.api.fields.encoded_reasoning import decode_reasoning
from app.api.fields.history import KnownItems, read_history
from app.api.fields.nulls import without_nulls
from app.api.fields.turns import Turns
from app.api.fields.values import only_known_types, read_call, required_string
from app.api.openai.responses.hosted_calls import is_hosted, read_hosted
from app.api.openai.responses.tools import ResponsesTool, ResponsesTools, function_name
from app.errors import ApiError
from app.json_types import JsonObject
from app.prompt import Message

NO_STORE = "This server stores nothing, because it was started without --store."
RESEND = "Send the whole conversation in input, earlier output items included."
_Parts = str | Annotated[list[JsonObject | str], limits.at_most(limits.MAX_PARTS)] | None


class InputItem(TypedDict, total=False):
    """A message, reasoning, a call or a call's output, as `type` says. A message may leave it out."""

    type: str | None
    id: str | None
    role: Literal["system", "developer", "user", "assistant"] | None
    content: _Parts
    summary: _Parts
    encrypted_content: str | None
    call_id: str | None
    name: str | None
    namespace: str | None
    arguments: Any
    input: str | None
    output: Any
    tools: ResponsesTools | None
    # These don't reach the prompt. A stored item is listed with them.
    status: Any
    phase: Any


_TYPED_ITEMS = frozenset(
    {
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "additional_tools",
        "tool_search_output",
    }
)
AnyItem = Annotated[InputItem, only_known_types(_TYPED_ITEMS.__contains__)]

InputItems = Annotated[
    list[AnyItem],
    limits.at_most(limits.MAX_MESSAGES),
    limits.members_within_limit("content", "summary", "tools"),
]


def placed(items: Sequence[InputItem], field: str) -> Iterator[tuple[InputItem, str]]:
    """Each item with its place, for an error to name."""
    for at, item in enumerate(items):
        yield item, f"{field}[{at}]"


def read_input(
    instructions: str | None,
    items: Sequence[InputItem],
    place: Callable[[int], str],
    reader: ContentReader,
    known: KnownItems | None,
) -> list[Message]:
    """`place` gives the place of the item at a position."""

    def read_at(item: InputItem, at: int, turns: Turns, reader: ContentReader) -> None:
        read_item(item, place(at), turns, reader)

    messages = read_history(items, read_at, "input", reader, known)
    if instructions:
        messages.insert(0, Message("system", instructions))
    if not messages:
        raise ApiError(
            "input is required, with at least one message, unless there are instructions.", param="input"
        )
    refuse_malformed(messages)
    return messages


def tools_in(items: Sequence[InputItem]) -> Iterator[tuple[list[ResponsesTool], int]]:
    """The lists of tools that items add to those of the request, each with its item's position."""
    for at, item in enumerate(items):
        if "tools" in item and item.get("type") in ("additional_tools", "tool_search_output"):
            yield item["tools"] or [], at


def read_item(item: InputItem, where: str, turns: Turns, reader: ContentReader) -> None:
    call_id = item.get("call_id")
    match type_of(item):
        case "message":
            _read_message(item, where, turns, reader)
        case "reasoning":
            turns.think(_reasoning(item, where, reader))
        case "function_call":
            turns.call(read_call(call_id, _called_name(item, where), item.get("arguments")))
        case "custom_tool_call":
            turns.call(read_call(call_id, _called_name(item, where), {"input": item.get("input") or ""}))
        case "function_call_output" | "custom_tool_call_output":
            turns.result(call_id, reader.output(item.get("output"), f"{where}.output"))
        case "additional_tools":
            pass  # It holds only what `tools_in` reads.
        case "tool_search_output":
            turns.result(call_id, "The tools that were found can now be called.")
        case "item_reference":
            # With a store, the item has been put in its place.
            advice = f"{RESEND} Most clients do so with store: false."
            raise ApiError(f"{where} refers to a stored item. {NO_STORE} {advice}", param=where)
        case kind:
            _read_untyped_item(kind, item, where, turns, reader)


def _read_untyped_item(kind: str, item: InputItem, where: str, turns: Turns, reader: ContentReader) -> None:
    """An item that validation has let through as it was, so its fields may hold anything."""
    if kind == "agent_message":
        # Codex's agents write to each other with these.
        turns.say("user", as_lines([reader.result(item.get("content"), f"{where}.content")]))
    elif is_hosted(kind):
        read_hosted(kind, item, where, turns, reader)
    elif item.get("role") == "assistant":
        turns.say("assistant", reader.unknown(item))
    elif kind.startswith("input_"):
        # A part that was sent without a message around it.
        turns.say("user", reader.parts(item, where))
    else:
        turns.aside(reader.unknown(item))


def type_of(item: InputItem) -> str:
    """A message and a reference may both leave out their type."""
    if kind := item.get("type"):
        return kind
    if item.get("id") is not None and without_nulls(dict(item)).keys() <= {"id", "type"}:
        return "item_reference"
    return "message"


def _read_message(item: InputItem, where: str, turns: Turns, reader: ContentReader) -> None:
    role = item.get("role")
    if role is None:
        raise ApiError(f"{where}.role is needed, as a string.", param=f"{where}.role")
    turns.say(role, reader.content(item.get("content"), f"{where}.content"))


def _reasoning(item: InputItem, where: str, reader: ContentReader) -> str:
    """The fullest form that the client has sent back."""
    return (
        reader.text(item.get("content"), f"{where}.content")
        or decode_reasoning(item.get("encrypted_content"))
        or reader.text(item.get("summary"), f"{where}.summary")
    )


def _called_name(item: InputItem, where: str) -> str:
    return function_name(required_string(item, "name", where), item.get("namespace"))
