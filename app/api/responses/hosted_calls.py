"""Past calls of the tools that OpenAI defines, in a conversation that began there. They read as any call."""

from collections.abc import Mapping
from typing import Any

from app.api.fields.content import ContentReader, as_lines
from app.api.fields.turns import Turns
from app.api.fields.values import read_call
from app.json_types import first_string
from app.prompt import Content

# Each tool has its own names for what it was asked, and for what came of it.
_WHOLE_ARGUMENTS_KEYS = ("action", "operation", "arguments")
_ARGUMENT_KEYS = ("actions", "queries", "code", "input", "revised_prompt")
_RESULT_KEYS = ("output", "outputs", "result", "results")
_FAILURES = ("failed", "incomplete")


def is_hosted(kind: str) -> bool:
    return kind == "program" or kind.endswith(("_call", "_output"))


def read_hosted(kind: str, item: Mapping[str, Any], where: str, turns: Turns, reader: ContentReader) -> None:
    call_id = first_string(item, "call_id", "id")
    if kind.endswith("_output"):
        turns.result(call_id, _result(kind, item, where, reader))
        return
    if kind == "tool_search_call":
        # Its output item follows, and has no other way to name it.
        call_id = first_string(item, "call_id")
    name = first_string(item, "name") or kind.removesuffix("_call")
    turns.call(read_call(call_id, name, reader.arguments(reader.without_bytes(_arguments(item)))))
    # Only a call that the client runs has a `call_id`, and an output item to follow.
    if not item.get("call_id") and kind != "tool_search_call":
        turns.result(call_id, _result(kind, item, where, reader))


def _arguments(item: Mapping[str, Any]) -> Any:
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


def _result(kind: str, item: Mapping[str, Any], where: str, reader: ContentReader) -> Content:
    """Templates have no flag for a failure, so the text must say it."""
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
