"""The input items of a Responses request, as chat messages."""

from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from app.api import limits
from app.api.responses.sealing import unseal
from app.api.responses.tools import ResponsesTool, Toolbox, function_name
from app.api.turns import Json, Turns, as_text, needed, text_of
from app.errors import Refusal

STATELESS = "This server stores nothing. Send the whole conversation in input, earlier output items included."
_Parts = str | Annotated[list[Json | str], Field(max_length=limits.MAX_PARTS)] | None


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
    tools: Annotated[list[ResponsesTool], Field(max_length=limits.MAX_TOOLS)] | None
    action: Any
    operation: Any
    status: str | None


def read_items(items: list[InputItem], turns: Turns, toolbox: Toolbox) -> None:
    """Some items declare more tools, which go into `toolbox`."""
    for at, item in enumerate(items):
        where = f"input[{at}]"
        match item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message"):
            case "message":
                turns.say(needed(item, "role", where), text_of(item.get("content"), f"{where}.content"))
            case "reasoning":
                turns.think(_reasoning(item, where))
            case "function_call":
                turns.call(item.get("call_id"), _name(item, where), item.get("arguments"))
            case "custom_tool_call":
                turns.call(item.get("call_id"), _name(item, where), {"input": item.get("input") or ""})
            case "function_call_output" | "custom_tool_call_output":
                turns.result(item.get("call_id"), _output(item.get("output"), f"{where}.output"))
            case "additional_tools":
                toolbox.add(item.get("tools") or (), f"{where}.tools")
            case "tool_search_output":
                toolbox.add(item.get("tools") or (), f"{where}.tools")
                turns.result(item.get("call_id"), "The tools that were found can now be called.")
            case "item_reference":
                message = (
                    f"{where} refers to a stored item. {STATELESS} Most clients do so with store: false."
                )
                raise Refusal(message, param=where)
            case kind:
                _read_hosted(kind, item, where, turns)


def _reasoning(item: InputItem, where: str) -> str:
    return (
        text_of(item.get("content"), f"{where}.content")
        or unseal(item.get("encrypted_content") or "")
        or text_of(item.get("summary"), f"{where}.summary")
    )


def _name(item: InputItem, where: str) -> str:
    return function_name(needed(item, "name", where), item.get("namespace"))


def _output(output: Any, where: str) -> str:
    """Text or parts by the book, but clients also send whatever JSON their tool returned."""
    members = output if isinstance(output, list) else [output]
    kinds = [str(each.get("type")) for each in members if isinstance(each, dict)]
    has_parts = any(kind.startswith(("input_", "output_", "computer_")) or kind == "text" for kind in kinds)
    return text_of(output, where) if has_parts or output in (None, []) else as_text(output)


def _read_hosted(kind: str, item: InputItem, where: str, turns: Turns) -> None:
    """A conversation begun elsewhere may hold calls of that provider's tools. They read as any call does."""
    call_id = item.get("call_id") or item.get("id")
    if kind.endswith("_output"):
        turns.result(call_id, _output(item.get("output"), f"{where}.output"))
    elif kind.endswith("_call"):
        arguments = item.get("action") or item.get("operation") or item.get("arguments")
        turns.call(call_id, item.get("name") or kind.removesuffix("_call"), arguments)
        # Only a call that the client runs has a `call_id`, and an output item to follow.
        if not item.get("call_id"):
            turns.result(call_id, as_text(item.get("output") or item.get("status") or ""))
    else:
        raise Refusal(f"{where} has the type {kind[:40]!r}, which is not supported.", param=f"{where}.type")
