"""Anthropic's tools and its choice among them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from app.api import limits
from app.api.fields.builtin_tools import cannot_force
from app.api.fields.nulls import RequestObject
from app.api.fields.tools import ToolMode, ToolName, tool_use
from app.errors import ApiError
from app.grammar import ToolUse
from app.json_types import JsonObject, json_text
from app.prompt import Tool

_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class MessagesTool(RequestObject):
    type: str | None = Field(None, description="A tool of any type but `custom` is left out.")
    name: ToolName | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: Annotated[list[Any], limits.at_most(limits.MAX_OPTIONS)] | None = None
    strict: bool | None = None

    @property
    def builtin_type(self) -> str | None:
        """The type of a tool that Anthropic defines. None for one that the client defines."""
        if self.type == "custom" or self.input_schema:
            return None
        return self.type


class MessagesToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_a_bare_mode(cls, choice: Any) -> Any:
        """Clients that also speak OpenAI's protocols may write it as those do."""
        if choice == "required":
            return {"type": "any"}
        if isinstance(choice, str):
            return {"type": choice}
        return choice

    def use(self, declared: list[MessagesTool], tools: Sequence[Tool]) -> ToolUse | None:
        """`tools` are those of `declared` that the model is shown."""
        name = None
        if self.type == "tool":
            if self.name is None:
                raise ApiError("tool_choice.name is needed when the type is tool.", param="tool_choice.name")
            name = self.name
        any_of_none = self.type == "any" and not tools
        for tool in declared:
            if tool.builtin_type and (any_of_none or (name and tool.name == name)):
                raise cannot_force(tool.builtin_type)
        return tool_use(tools, _MODES[self.type], parallel=not self.disable_parallel_tool_use, name=name)


def read_tools(declared: list[MessagesTool]) -> list[Tool]:
    return [_read_tool(tool, f"tools[{at}]") for at, tool in enumerate(declared) if not tool.builtin_type]


def _read_tool(tool: MessagesTool, where: str) -> Tool:
    if tool.name is None:
        raise ApiError(f"{where}.name is needed, beside input_schema.", param=f"{where}.name")
    lines = [f"Example input: {json_text(example)}" for example in tool.input_examples or ()]
    if tool.description:
        lines.insert(0, tool.description)
    return Tool(
        tool.name,
        description="\n".join(lines) or None,
        parameters=tool.input_schema or None,
        strict=tool.strict or None,
    )
