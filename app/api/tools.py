"""A request's tools and its choice among them, checked in one way for every protocol."""

from typing import Any, Literal

from app.errors import Refusal
from app.generation.constraints import ToolUse


def tool_use(
    tools: list[dict[str, Any]],
    mode: Literal["auto", "none", "required"] = "auto",
    name: str | None = None,
    parallel: bool = True,
    allowed: list[str] | None = None,
) -> ToolUse | None:
    """`tools` are in the chat API's shape. `allowed` narrows those that may be called."""
    declared = {tool["function"]["name"] for tool in tools}
    for wanted in [*(allowed or ()), *([] if name is None else [name])]:
        if wanted not in declared:
            raise Refusal(
                f"tool_choice names {wanted[:256]!r}, which is not among the tools.", param="tool_choice"
            )
    if allowed is not None:
        tools = [tool for tool in tools if tool["function"]["name"] in allowed]
    if mode == "required" and not tools:
        raise Refusal("tool_choice requires a call, but there are no tools.", param="tool_choice")
    return ToolUse(tools, mode, name, parallel) if tools else None
