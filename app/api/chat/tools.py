"""The tools of a chat request, and its choice among them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import ModelWrapValidatorHandler, model_validator

from app.api import limits
from app.api.fields.nulls import RequestObject, without_nulls
from app.api.fields.tools import ToolMode, ToolName, tool_use
from app.api.openai.custom_tools import CUSTOM_TOOL_PARAMETERS, grammar_paragraph
from app.errors import ApiError
from app.grammar import ToolUse
from app.json_types import JsonObject
from app.prompt import Tool


class Function(RequestObject):
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class CustomGrammar(RequestObject):
    syntax: str | None = None
    definition: str


class CustomFormat(RequestObject):
    type: Literal["text", "grammar"] = "text"
    grammar: CustomGrammar | None = None


class Custom(RequestObject):
    """A tool that takes free text."""

    name: ToolName
    description: str | None = None
    format: CustomFormat = CustomFormat()

    def tool(self) -> Tool:
        paragraphs = [self.description] if self.description else []
        if grammar := self.format.grammar:
            paragraphs.append(grammar_paragraph(grammar.syntax, grammar.definition))
        return Tool(self.name, "\n\n".join(paragraphs) or None, CUSTOM_TOOL_PARAMETERS)


class ChatTool(RequestObject):
    """Has `function` or `custom`."""

    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    _sent: JsonObject

    @model_validator(mode="wrap")
    @classmethod
    def _remember_what_was_sent(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Validation loses the order of keys and the unknown ones, and a template prints both."""
        tool = validate(data)
        if isinstance(data, dict):
            tool._sent = data
        if tool.function:
            tool.custom = None
        return tool

    def tool(self, where: str) -> Tool:
        if self.custom:
            return self.custom.tool()
        function = self.function
        if function is None:
            raise ApiError(f"{where}.{self.type} is required.", param=f"{where}.{self.type}")
        as_sent = without_nulls(self._sent)
        as_sent["function"] = without_nulls(as_sent["function"])
        if "type" not in as_sent:
            as_sent = {"type": "function", **as_sent}
        return Tool(function.name, function.description, function.parameters, function.strict, as_sent)


class Named(RequestObject):
    name: str


class _ToolReference(RequestObject):
    function: Named | None = None
    custom: Named | None = None

    def name(self, where: str) -> str:
        named = self.function or self.custom
        if named is None:
            raise ApiError(f"{where} needs function.name or custom.name.", param=f"{where}.function")
        return named.name


class AllowedTool(_ToolReference):
    type: Literal["function", "custom"] = "function"


class AllowedTools(RequestObject):
    mode: ToolMode = "auto"
    tools: Annotated[list[AllowedTool], limits.at_most(limits.MAX_TOOLS)]


class ChatToolChoice(_ToolReference):
    """One tool, a list of them, or a mode that is written as an object."""

    type: Literal["function", "custom", "allowed_tools", ToolMode] = "function"
    allowed_tools: AllowedTools | None = None

    def use(self, tools: Sequence[Tool], *, parallel: bool) -> ToolUse | None:
        if self.type == "function" or self.type == "custom":
            return tool_use(tools, "required", parallel=parallel, name=self.name("tool_choice"))
        if self.type != "allowed_tools":
            return tool_use(tools, self.type, parallel=parallel)
        where = "tool_choice.allowed_tools"
        if self.allowed_tools is None:
            raise ApiError(f"{where} is required.", param=where)
        names = [tool.name(f"{where}.tools[{at}]") for at, tool in enumerate(self.allowed_tools.tools)]
        return tool_use(tools, self.allowed_tools.mode, parallel=parallel, allowed=names)
