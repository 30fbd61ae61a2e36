"""Stored items as they are listed.

An item is stored as it was sent, so that it always makes the same prompt. A request may leave out much that
the SDK's types for a listed item require, such as a message's type or its parts. That is filled in here.

An item may have tens of megabytes, so a long value stays the JSON that it is, as a `Raw`.
"""

from typing import Any

from msgspec import Raw, json

from app.api.fields.content_parts import is_part
from app.api.fields.request_body import without_nulls
from app.json_types import JsonObject
from app.store.records import ItemPage, StoredItem, first_byte, read_fields, read_members

_TEXT_TYPES = (None, "text", "input_text", "output_text", "reasoning_text", "summary_text")
_LONG_BYTES = 2**14


def listed_page(page: ItemPage) -> JsonObject:
    return {
        "object": "list",
        "data": [listed(item) for item in page.items],
        # The SDK's types allow no null here.
        "first_id": page.items[0].id if page.items else "",
        "last_id": page.items[-1].id if page.items else "",
        "has_more": page.has_more,
    }


def listed(stored: StoredItem) -> JsonObject:
    """The item with all that the SDK's type for it requires."""
    item = _members(Raw(stored.json))
    kind = item.get("type") or "message"
    item |= {"id": stored.id, "type": kind}
    match kind:
        case "message":
            text_type = "output_text" if item["role"] == "assistant" else "input_text"
            item["content"] = _parts(item.get("content", ""), text_type)
        case "reasoning":
            item["summary"] = _parts(item.get("summary", []), "summary_text")
            item["content"] = _parts(item.get("content", []), "reasoning_text")
        case "function_call":
            item["arguments"] = _json_text(item.get("arguments", {}))
        case "custom_tool_call":
            item.setdefault("input", "")
        case "function_call_output" | "custom_tool_call_output":
            item["output"] = _output(item.get("output", ""))
        case "tool_search_call" | "tool_search_output":
            payload: JsonObject = {"arguments": {}} if kind == "tool_search_call" else {"tools": []}
            execution = "client" if "call_id" in item else "server"
            return {"execution": execution, "status": "completed", **payload} | item
        case "additional_tools":
            return {"role": "developer", "tools": []} | item
        case _:
            return item
    if "_call" in kind:
        item.setdefault("call_id", "")
    item.setdefault("status", "completed")
    return item


def _members(value: Raw | JsonObject) -> JsonObject:
    """An object without its nulls, in which only short values are decoded."""
    if isinstance(value, Raw):
        value = {name: _decoded_if_short(member) for name, member in read_fields(value).items()}
    return without_nulls(value)


def _decoded_if_short(value: Raw) -> Any:
    return json.decode(value) if len(value) <= _LONG_BYTES else value


def _is_string(value: Any) -> bool:
    return first_byte(value) == b'"' if isinstance(value, Raw) else isinstance(value, str)


def _json_text(value: Any) -> Any:
    """A string as it is, and any other value's JSON as a string."""
    if _is_string(value):
        return value
    return Raw(b'"%b"' % json.encode(value).replace(b"\\", b"\\\\").replace(b'"', b'\\"'))


def _outline(value: Any) -> Any:
    """The value, decoded but for the end of each long string."""
    if not isinstance(value, Raw):
        return value
    if len(value) <= _LONG_BYTES:
        return json.decode(value)
    if first_byte(value) == b"{":
        return {name: _outline(member) for name, member in read_fields(value).items()}
    if first_byte(value) == b"[":
        return list(map(_outline, read_members(value)))
    return str(memoryview(value)[1:_LONG_BYTES], errors="ignore")


def _output(output: Any) -> Any:
    if isinstance(output, Raw) and first_byte(output) == b"[":
        output = read_members(output)
    if isinstance(output, list) and all(map(is_part, map(_outline, output))):
        return _parts(output, "input_text")
    return _json_text(output)


def _parts(content: Any, text_type: str) -> list[JsonObject]:
    if _is_string(content):
        content = [content]
    elif isinstance(content, Raw):
        content = read_members(content)
    return [_part({"text": each} if _is_string(each) else each, text_type) for each in content]


def _part(given: Raw | JsonObject, text_type: str) -> JsonObject:
    part = _members(given)
    if part.get("type") in _TEXT_TYPES:
        part["type"] = text_type
    if part["type"] == "output_text":
        part.setdefault("annotations", [])
    elif part["type"] == "input_image":
        part.setdefault("detail", "auto")
    return part
