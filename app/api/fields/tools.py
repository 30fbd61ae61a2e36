"""A request's tools and its choice among them, checked in one way for every protocol."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from app.api import limits
from app.api.fields.quoting import quoted
from app.errors import ApiError
from app.grammar import ToolUse
from app.prompt import Tool

ToolName = Annotated[str, Field(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
ToolMode = Literal["auto", "none", "required"]


def tool_use(
    tools: Sequence[Tool],
    mode: ToolMode,
    *,
    parallel: bool,
    name: str | None = None,
    allowed: Sequence[str] | None = None,
) -> ToolUse | None:
    """`name` is the tool that must be called. `allowed` narrows those that may be."""
    if name is not None:
        _check_declared([name], tools)
    declared = len(tools)
    if allowed is not None:
        _check_declared(allowed, tools)
        allowed_names = set(allowed)
        tools = [tool for tool in tools if tool.name in allowed_names]
    if tools:
        return ToolUse(tools, mode, name, parallel, narrowed=len(tools) < declared)
    if mode == "required":
        raise ApiError("tool_choice requires a call, but there are no tools.", param="tool_choice")
    return None


def _check_declared(names: Sequence[str], tools: Sequence[Tool]) -> None:
    declared = {tool.name for tool in tools}
    for name in names:
        if name not in declared:
            message = f"tool_choice names {quoted(name)}, which is not among the tools."
            raise ApiError(message, param="tool_choice")
