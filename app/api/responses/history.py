"""The input items of a Responses request, as the core's messages."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import TypeAdapter
from typing_extensions import TypedDict

from app.api import limits
from app.api.fields.content_parts import ContentReader, as_lines
from app.api.fields.history_builder import (
    CachedHistory,
    HistoryBuilder,
    only_known_types,
    read_call,
    read_history,
    required_string,
)
from app.api.fields.past_compactions import PackedCompaction, decode_compaction, tools_packed_in
from app.api.fields.past_reasoning import read_block, report_unread, split_reasoning
from app.api.fields.request_body import without_nulls
from app.api.responses.tool_set import ResponsesTool, ResponsesTools, ToolSet, ToolSource, function_name
from app.errors import ApiError
from app.generation.delta import fallback_content
from app.json_types import JsonObject, first_string, json_text
from app.prompt import Content, Message, Tool, text_of

NO_STORE = "This server stores nothing, because it was started without --store."
RESEND = "Send the whole conversation in input, earlier output items included."
_TOOL_ITEMS: tuple[ToolSource, ...] = ("additional_tools", "tool_search_output")
_UNFINISHED = ("in_progress", "incomplete")

# Each hosted tool has its own names for what it was asked, and for what came of it.
_WHOLE_ARGUMENTS_KEYS = ("action", "operation", "arguments")
_ARGUMENT_KEYS = ("actions", "queries", "code", "input", "revised_prompt")
_RESULT_KEYS = ("output", "outputs", "result", "results")
_FAILURES = ("failed", "incomplete")


_Parts = str | Annotated[list[JsonObject | str], limits.max_items(limits.MAX_PARTS)] | None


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
    status: Any
    # This doesn't reach the prompt. A stored item is listed with it.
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
_TOOLS = TypeAdapter[list[ResponsesTool]](ResponsesTools)
AnyItem = Annotated[InputItem, only_known_types(_TYPED_ITEMS.__contains__)]

InputItems = Annotated[
    list[AnyItem],
    limits.max_items(limits.MAX_MESSAGES),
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
    known: CachedHistory | None,
) -> list[Message]:
    """Read the instructions and all items into messages.

    `place` gives the place of the item at a position.
    """

    def read_at(item: InputItem, at: int, history: HistoryBuilder, reader: ContentReader) -> None:
        read_item(item, place(at), history, reader)

    messages = read_history(items, read_at, "input", reader, known)
    if instructions:
        messages.insert(0, Message("system", instructions))
    if all(message.loaded_tools and not message.content for message in messages):
        raise ApiError(
            "input is required, with at least one message, unless there are instructions.", param="input"
        )
    return messages


def prefill_of(
    items: Sequence[InputItem], final: Message, reader: ContentReader, *, has_format: bool
) -> Message | None:
    """The final message as the model is to continue it, or None if the model starts a new turn.

    An unfinished item asks for that, and so does reasoning with no status and nothing after it.
    """
    if final.role != "assistant" or (kind := type_of(items[-1])) not in ("message", "reasoning"):
        return None
    status = items[-1].get("status")
    if status not in _UNFINISHED and (status or kind == "message"):
        return None
    text = text_of(final.content)
    after_reasoning = kind == "message" and len(items) > 1 and items[-2].get("type") == "reasoning"
    if after_reasoning and text == fallback_content(read_block(items[-2], "input", ContentReader())):
        final, text = replace(final, content=""), ""  # It was the reasoning that was cut.
    # A status is only a hint, so what rules a prefill out must not end the conversation.
    if final.tool_calls or (text and (kind == "reasoning" or has_format)):
        if status:
            reader.adjusted["input.status"] = "completed"
        return None
    return final


def add_tools_in(items: Sequence[InputItem], place: Callable[[int], str], tool_set: ToolSet) -> None:
    """Add the tools that items bring. `place` gives the place of the item at a position."""
    for at, item in enumerate(items):
        if "tools" in item:
            _add_tools_of(item, place(at), tool_set)
        elif item.get("type") == "compaction":
            tool_set.add(_tools_of(item, place(at)), f"{place(at)}.encrypted_content", "tool_search_output")


def tools_in(items: Sequence[InputItem]) -> list[JsonObject]:
    """The definitions of the tools that items bring, each once, for a compaction to keep."""
    distinct = {json_text(tool): dict(tool) for item in items for tool in _tools_of(item, "input")}
    return list(distinct.values())[-limits.MAX_TOOLS :]


def _tools_of(item: InputItem, where: str) -> list[ResponsesTool]:
    if item.get("type") == "compaction":
        return tools_packed_in(item.get("encrypted_content"), _TOOLS, where)
    return (item.get("tools") or []) if item.get("type") in _TOOL_ITEMS else []


def _add_tools_of(item: InputItem, where: str, tool_set: ToolSet) -> list[Tool]:
    """Add the tools of one item, and return those that it loads."""
    for source in _TOOL_ITEMS:
        if item.get("type") == source:
            return tool_set.add(item.get("tools") or [], f"{where}.tools", source)
    return []


def type_of(item: InputItem) -> str:
    """An item's type. A message and a reference may both leave theirs out."""
    if kind := item.get("type"):
        return kind
    if item.get("id") is not None and without_nulls(dict(item)).keys() <= {"id", "type"}:
        return "item_reference"
    return "message"


def names_reasoning(item: InputItem) -> bool:
    """Whether this is a reasoning item that was sent back with its id, and without any form of its text."""
    if item.get("type") != "reasoning" or not item.get("id"):
        return False
    return not (item.get("content") or item.get("summary") or item.get("encrypted_content"))


def read_item(item: InputItem, where: str, history: HistoryBuilder, reader: ContentReader) -> None:
    """Add one item to a history."""
    call_id = item.get("call_id")
    match type_of(item):
        case "message":
            _read_message(item, where, history, reader)
        case "reasoning":
            _read_reasoning(item, where, history, reader)
        case "function_call":
            arguments = reader.arguments(item.get("arguments"))
            history.add_call(read_call(call_id, _called_name(item, where), arguments))
        case "custom_tool_call":
            history.add_call(
                read_call(call_id, _called_name(item, where), {"input": item.get("input") or ""})
            )
        case "function_call_output" | "custom_tool_call_output":
            history.add_result(call_id, reader.result(item.get("output"), f"{where}.output"))
        case "additional_tools":
            if tools := _add_tools_of(item, where, ToolSet()):
                history.add_content("developer", "", tools)
        case "tool_search_output":
            tools = _add_tools_of(item, where, ToolSet())
            history.add_result(call_id, "\n".join(tool.name for tool in tools) or "No tool was found.", tools)
        case "item_reference":
            # With a store, the item has been put in its place.
            advice = f"{RESEND} Most clients do so with store: false."
            raise ApiError(f"{where} refers to a stored item. {NO_STORE} {advice}", param=where)
        case kind:
            _read_untyped_item(kind, item, where, history, reader)


def _own_compaction(item: InputItem, reader: ContentReader) -> PackedCompaction | None:
    """What a compaction item holds. Another provider's can't be read, so it can't stand for anything."""
    packed = decode_compaction(item.get("encrypted_content"), reader)
    return packed if packed and packed.summary else None


def _read_untyped_item(
    kind: str, item: InputItem, where: str, history: HistoryBuilder, reader: ContentReader
) -> None:
    """Read an item of a type that validation does not know, so that its fields may hold anything."""
    if kind == "agent_message":
        # Codex's agents write to each other with these.
        content = item.get("content")
        parts = list(map(_as_plain_part, content)) if isinstance(content, list) else content
        history.add_content("user", as_lines([reader.result(parts, f"{where}.content")]))
    elif kind == "compaction" and (packed := _own_compaction(item, reader)):
        packed.add_to(history, reader)
    elif kind == "compaction_trigger":
        pass  # It asks for something only as the last item.
    elif _is_hosted(kind):
        _read_hosted(kind, item, where, history, reader)
    elif item.get("role") == "assistant":
        history.add_content("assistant", reader.unknown(item))
    elif kind.startswith("input_"):
        # A part that was sent without a message around it.
        history.add_content("user", reader.parts(item, where))
    else:
        history.add_roleless(reader.unknown(item))


def _as_plain_part(part: Any) -> Any:
    """Make text of an agent's `encrypted_content`. Only OpenAI encrypts it, and its tokens begin alike."""
    text = part.get("encrypted_content") if isinstance(part, dict) else None
    if isinstance(text, str) and part.get("type") == "encrypted_content" and not text.startswith("gAAAA"):
        return {"type": "input_text", "text": text}
    return part


def _read_message(item: InputItem, where: str, history: HistoryBuilder, reader: ContentReader) -> None:
    role = item.get("role")
    if role is None:
        raise ApiError(f"{where}.role is needed, as a string.", param=f"{where}.role")
    content = item.get("content")
    if role == "assistant" and isinstance(content, list):
        parts, reasoning = split_reasoning(content, f"{where}.content", reader)
        history.add_reasoning(reasoning or "")
        history.add_content(role, parts)
    else:
        history.add_content(role, reader.content(content, f"{where}.content"))
    if item.get("status") in _UNFINISHED:
        history.mark_unfinished()


def _read_reasoning(item: InputItem, where: str, history: HistoryBuilder, reader: ContentReader) -> None:
    text = read_block(item, where, reader)
    history.add_reasoning(text)
    if text and item.get("status") in _UNFINISHED:
        history.mark_unfinished()
    elif names_reasoning(item):
        # With a store that has it, the whole item has been put in its place.
        report_unread(reader)


def _called_name(item: InputItem, where: str) -> str:
    return function_name(required_string(item, "name", where), item.get("namespace"))


def _is_hosted(kind: str) -> bool:
    """Whether this type is the call or the output of one of OpenAI's own tools, such as web search."""
    return kind == "program" or kind.endswith(("_call", "_output"))


def _read_hosted(
    kind: str, item: Mapping[str, Any], where: str, history: HistoryBuilder, reader: ContentReader
) -> None:
    """Add a hosted tool's item as a plain call, a result, or both."""
    call_id = first_string(item, "call_id", "id")
    if kind.endswith("_output"):
        history.add_result(call_id, _hosted_result(kind, item, where, reader))
        return
    if kind == "tool_search_call":
        # Its output item follows, and has no other way to name it.
        call_id = first_string(item, "call_id")
    name = first_string(item, "name") or kind.removesuffix("_call")
    history.add_call(
        read_call(call_id, name, reader.arguments(reader.without_bytes(_hosted_arguments(item))))
    )
    # Only a call that the client runs has a `call_id`, and an output item to follow.
    if not item.get("call_id") and kind != "tool_search_call":
        history.add_result(call_id, _hosted_result(kind, item, where, reader))


def _hosted_arguments(item: Mapping[str, Any]) -> Any:
    arguments = {key: item[key] for key in _ARGUMENT_KEYS if item.get(key)}
    for key in _WHOLE_ARGUMENTS_KEYS:
        value = item.get(key)
        if value and isinstance(value, dict):
            return value | arguments
        if value and key == "arguments":
            return value
        if value:
            arguments[key] = value
    return arguments


def _hosted_result(kind: str, item: Mapping[str, Any], where: str, reader: ContentReader) -> Content:
    """What came of a hosted call. Templates have no flag for a failure, so the text says it."""
    lines: list[Content] = []
    if item.get("error"):
        lines.append(f"Error: {reader.json(item['error'])}")
    elif item.get("status") in _FAILURES:
        lines.append(f"Error: the call's status is {item['status']}.")
    for key in _RESULT_KEYS:
        if not item.get(key):
            continue
        if kind == "image_generation_call":
            lines.append(reader.left_out("image"))
        else:
            lines.append(reader.result(item[key], f"{where}.{key}"))
    return as_lines(lines) or first_string(item, "status") or ""
