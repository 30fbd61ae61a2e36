"""Anthropic's tools and its choice among them."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from app.api import hosted
from app.api.tools import tool_use
from app.api.turns import Json, as_text
from app.errors import Refusal
from app.generation.constraints import ToolUse

_MODES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class MessagesTool(BaseModel):
    type: str | None = Field(None, description="A tool of any type but `custom` is left out.")
    name: str | None = Field(None, min_length=1, max_length=256)
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None

    @property
    def hosted_type(self) -> str | None:
        return None if self.type in (None, "custom") or self.input_schema else self.type


class MessagesToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def use(self, tools: list[MessagesTool], functions: list[Json]) -> ToolUse | None:
        name = self.name if self.type == "tool" else None
        if self.type == "tool" and name is None:
            raise Refusal("tool_choice.name is needed when the type is tool.", param="tool_choice.name")
        for tool in tools:
            if tool.hosted_type and (tool.name == name if name else self.type == "any" and not functions):
                raise hosted.cannot_force(tool.hosted_type)
        return tool_use(functions, _MODES[self.type], name, not self.disable_parallel_tool_use)


def as_functions(tools: list[MessagesTool]) -> list[Json]:
    return [_function(tool, f"tools[{at}]") for at, tool in enumerate(tools) if not tool.hosted_type]


def _function(tool: MessagesTool, where: str) -> Json:
    if tool.name is None:
        raise Refusal(f"{where}.name is needed, beside input_schema.", param=f"{where}.name")
    examples = [f"Example input: {as_text(example)}" for example in tool.input_examples or ()]
    function = {
        "name": tool.name,
        "description": "\n".join(filter(None, (tool.description, *examples))),
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    return {"type": "function", "function": {key: value for key, value in function.items() if value}}
