"""The tools of a Responses request as plain functions, and the way back from a function's name."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple, Required, get_args

from pydantic import AfterValidator, ConfigDict, with_config
from typing_extensions import TypedDict

from app.api import limits
from app.api.fields.history_builder import required_string
from app.api.fields.request_body import RequestObject
from app.api.fields.tool_fields import (
    CUSTOM_TOOL_PARAMETERS,
    GRAMMAR_NOT_ENFORCED,
    ToolMode,
    ToolName,
    cannot_force,
    grammar_paragraph,
    left_out,
    tool_use,
)
from app.errors import ApiError
from app.grammar import ToolUse
from app.json_types import JsonObject
from app.prompt import Tool

_CALLABLE = ("function", "custom")


class CustomToolFormat(TypedDict, total=False):
    type: str | None
    syntax: str | None
    definition: str | None


@with_config(ConfigDict(extra="allow"))
class NamespaceMember(TypedDict, total=False):
    """A `function` or a `custom` tool. Other types are left out."""

    type: Required[str]
    name: ToolName | None
    description: str | None
    parameters: JsonObject | None
    strict: bool | None
    format: CustomToolFormat | None


@with_config(ConfigDict(extra="allow"))
class ResponsesTool(NamespaceMember, total=False):
    """A `function`, a `custom` tool or a `namespace` of them. Other types are left out."""

    tools: Annotated[list[NamespaceMember], limits.max_items(limits.MAX_TOOLS)] | None


ResponsesTools = Annotated[
    list[ResponsesTool], limits.max_items(limits.MAX_TOOLS), limits.members_within_limit("tools")
]


class ChosenTool(RequestObject):
    type: str
    name: ToolName | None = None
    namespace: ToolName | None = None


class ResponsesToolChoice(ChosenTool):
    """One tool, a list of them with the type `allowed_tools`, or a mode that is written as an object."""

    mode: ToolMode | None = None
    tools: Annotated[list[ChosenTool], limits.max_items(limits.MAX_TOOLS)] | None = None


def _bare_mode(choice: ToolMode | ResponsesToolChoice) -> str | ResponsesToolChoice:
    if isinstance(choice, ResponsesToolChoice) and choice.type in get_args(ToolMode):
        return choice.type
    return choice


ToolChoice = Annotated[ToolMode | ResponsesToolChoice, AfterValidator(_bare_mode)]


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


class ToolSet:
    """A request's tools. A later tool replaces an earlier one of the same name."""

    def __init__(self) -> None:
        self.adjusted: dict[str, object] = {}
        # Both by the name that the model is shown.
        self._tools: dict[str, Tool] = {}
        self._client_tools: dict[str, ClientTool] = {}
        # The names that the model is shown, by the name without its namespace.
        self._shown_names: dict[str, set[str]] = {}

    @property
    def tools(self) -> list[Tool]:
        return list(self._tools.values())

    def add(self, tools: Iterable[ResponsesTool], where: str) -> None:
        for at, tool in enumerate(tools):
            if tool["type"] == "namespace":
                self._add_namespace(tool, f"{where}[{at}]")
            else:
                self._add_tool(tool, f"{where}[{at}]")

    def client_tool(self, called: str) -> ClientTool:
        """Find the tool that the model has called.

        Prompts speak of a tool without its namespace, so models call it that way too.
        """
        if called in self._client_tools:
            return self._client_tools[called]
        alike = self._shown_names.get(called, ())
        if len(alike) == 1:
            (shown,) = alike
            return self._client_tools[shown]
        return ClientTool(called)

    def use(self, choice: ToolChoice, *, parallel: bool) -> ToolUse | None:
        """Say which tools the model may or must call."""
        if isinstance(choice, str):
            return tool_use(self.tools, choice, parallel=parallel)
        if choice.type != "allowed_tools":
            return tool_use(self.tools, "required", parallel=parallel, name=self._chosen(choice))
        listed = choice.tools or []
        names = [self._chosen(each) for each in listed if each.type in _CALLABLE]
        if listed and not names and choice.mode == "required":
            raise cannot_force(listed[0].type)
        return tool_use(self.tools, choice.mode or "auto", parallel=parallel, allowed=names)

    def _chosen(self, choice: ChosenTool) -> str:
        if choice.type not in _CALLABLE:
            raise cannot_force(choice.type)
        if choice.name is None:
            raise ApiError("tool_choice needs the tool's name, beside its type.", param="tool_choice.name")
        client_tool = self.client_tool(function_name(choice.name, choice.namespace))
        return function_name(client_tool.name, client_tool.namespace)

    def _add_namespace(self, namespace: ResponsesTool, where: str) -> None:
        name = required_string(namespace, "name", where)
        # Its description has no place of its own in a prompt, so it goes before that of its first tool.
        preface = namespace.get("description")
        for at, tool in enumerate(namespace.get("tools") or ()):
            self._add_tool(tool, f"{where}.tools[{at}]", name, preface)
            preface = None

    def _add_tool(
        self, tool: NamespaceMember, where: str, namespace: str | None = None, preface: str | None = None
    ) -> None:
        if tool["type"] not in _CALLABLE:
            self.adjusted |= left_out([tool["type"]])
            return
        client_tool = ClientTool(
            required_string(tool, "name", where), namespace, custom=tool["type"] == "custom"
        )
        name = function_name(client_tool.name, namespace)
        paragraphs = (preface, tool.get("description"), self._syntax(tool))
        parameters = CUSTOM_TOOL_PARAMETERS if client_tool.custom else tool.get("parameters")
        self._tools[name] = Tool(
            name,
            description="\n\n".join(paragraph for paragraph in paragraphs if paragraph) or None,
            parameters=parameters or None,
            strict=tool.get("strict") or None,
        )
        self._client_tools[name] = client_tool
        self._shown_names.setdefault(client_tool.name, set()).add(name)
        if len(self._tools) > limits.MAX_TOOLS:
            raise ApiError(f"The limit is {limits.MAX_TOOLS} tools, in all namespaces.", param="tools")

    def _syntax(self, tool: NamespaceMember) -> str | None:
        form = tool.get("format") or {}
        definition = form.get("definition")
        if not definition:
            return None
        self.adjusted |= GRAMMAR_NOT_ENFORCED
        return grammar_paragraph(form.get("syntax"), definition)


def function_name(name: str, namespace: str | None) -> str:
    """The name that the model is shown for a tool, since chat templates have no namespaces.

    `functions` is the namespace that tools are in by default.
    """
    if not namespace or namespace == "functions":
        return name
    return f"{namespace.rstrip('_')}__{name}"
