"""Stored items as they are listed.

An item is stored as it was sent, so that it always makes the same prompt. A request may leave out much that
the SDK's types for a listed item require, such as a message's type or its parts. That is filled in here.
"""

from typing import Any

from msgspec import json

from app.api.fields.content import is_part
from app.api.fields.nulls import without_nulls
from app.api.fields.values import json_text
from app.json_types import JsonObject
from app.store.records import ItemPage, StoredItem

_TEXT_TYPES = (None, "text", "input_text", "output_text", "reasoning_text", "summary_text")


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
    item = without_nulls(json.decode(stored.json))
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
            item["arguments"] = json_text(item.get("arguments", {}))
        case "custom_tool_call":
            item.setdefault("input", "")
        case "function_call_output" | "custom_tool_call_output":
            item["output"] = _output(item.get("output", ""))
        case "additional_tools":
            return {"role": "developer", "tools": []} | item
        case _:
            return item
    if "_call" in kind:
        item.setdefault("call_id", "")
    item.setdefault("status", "completed")
    return item


def _output(output: Any) -> Any:
    if isinstance(output, list) and all(map(is_part, output)):
        return _parts(output, "input_text")
    return json_text(output)


def _parts(content: str | list[Any], text_type: str) -> list[JsonObject]:
    members = [content] if isinstance(content, str) else content
    return [_part({"text": each} if isinstance(each, str) else each, text_type) for each in members]


def _part(given: JsonObject, text_type: str) -> JsonObject:
    part = without_nulls(given)
    if part.get("type") in _TEXT_TYPES:
        part["type"] = text_type
    if part["type"] == "output_text":
        part.setdefault("annotations", [])
    elif part["type"] == "input_image":
        part.setdefault("detail", "auto")
    return part
