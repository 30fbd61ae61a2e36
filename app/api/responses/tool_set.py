"""The tools of a Responses request as plain functions, and the way back from a function's name."""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple, Required, get_args

from msgspec.structs import replace
from pydantic import AfterValidator, ConfigDict, with_config
from typing_extensions import TypedDict

from app.api import limits
from app.api.fields.history_builder import required_string
from app.api.fields.request_body import RequestObject
from app.api.fields.tool_fields import (
    ToolMode,
    ToolName,
    cannot_force,
    custom_tool,
    input_grammar,
    left_out,
    tool_use,
)
from app.errors import ApiError
from app.grammar import ToolUse
from app.json_types import JsonObject
from app.prompt import InputGrammar, Tool

_CALLABLE = ("function", "custom")
# The type of a search for tools, and the name of the function that the model is shown for it.
SEARCH = "tool_search"
# For a client that doesn't describe its search.
_SEARCH_DESCRIPTION = "Finds more tools, which can then be called."
_SEARCH_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "What the tools should do."}},
    "required": ["query"],
}

# The request's own field, or the type of an input item.
ToolSource = Literal["tools", "additional_tools", "tool_search_output"]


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
    defer_loading: bool | None


@with_config(ConfigDict(extra="allow"))
class ResponsesTool(NamespaceMember, total=False):
    """A `function`, a `custom` tool, a `namespace` of them, or a `tool_search` that the client runs."""

    execution: str | None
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
    is_search: bool = False


class ToolSet:
    """A request's tools. A later tool replaces an earlier one of the same name.

    One with `defer_loading` waits until an item loads it, provided that the client runs a search.
    """

    def __init__(self) -> None:
        self.adjusted: dict[str, object] = {}
        # Both by the name that the model is shown.
        self._tools: dict[str, Tool] = {}
        self._client_tools: dict[str, ClientTool] = {}
        # The names that the model is shown, by the name without its namespace.
        self._shown_names: dict[str, set[str]] = {}
        # Each tool without its namespace's description, which any member may come with.
        self._bare: dict[str, Tool] = {}
        # The names of those that were declared with `defer_loading`, and of those that are still not loaded.
        self._deferred: set[str] = set()
        self._waiting: set[str] = set()

    @property
    def tools(self) -> list[Tool]:
        """The tools that the model is shown, and may call."""
        return [tool for name, tool in self._tools.items() if name not in self._waiting]

    def add(self, tools: Iterable[ResponsesTool], where: str, source: ToolSource = "tools") -> list[Tool]:
        """Add a list of tools, and return those of them that don't wait."""
        added = []
        for at, tool in enumerate(tools):
            place = f"{where}[{at}]"
            if tool["type"] == "namespace":
                added += self._add_namespace(tool, place, source)
            elif is_client_search(tool):
                added += self._add_search(tool, source)
            else:
                added += self._add_tool(tool, place, source)
        return added

    def show_unreachable(self, choice: ToolChoice) -> None:
        """Stop deferring the tools that no search could load in time. Call it once all are added."""
        if not self._has_search:
            self._waiting.clear()
            for name in self._deferred:
                self._tools[name] = replace(self._tools[name], deferred=False)
                members = "tools." if self._client_tools[name].namespace else ""
                self.adjusted[f"tools.{members}defer_loading"] = "false"
        elif not isinstance(choice, str):
            listed = (choice.tools or []) if choice.type == "allowed_tools" else [choice]
            names = {self._chosen(each) for each in listed if self._can_choose(each)}
            if SEARCH not in names:
                self._waiting -= names

    @property
    def _has_search(self) -> bool:
        return SEARCH in self._client_tools and self._client_tools[SEARCH].is_search

    def client_tool(self, called: str) -> ClientTool:
        """Find the tool that the model has called.

        Prompts speak of a tool without its namespace, so models call it that way too.
        """
        if called in self._client_tools:
            return self._client_tools[called]
        alike = self._shown_names.get(called, set())
        alike = (alike - self._waiting) or alike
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
        names = [self._chosen(each) for each in listed if self._can_choose(each)]
        names = [name for name in names if name not in self._waiting]
        if listed and not names and choice.mode == "required":
            raise cannot_force(listed[0].type)
        return tool_use(self.tools, choice.mode or "auto", parallel=parallel, allowed=names)

    def _can_choose(self, choice: ChosenTool) -> bool:
        return choice.type in _CALLABLE or (choice.type == SEARCH and self._has_search)

    def _chosen(self, choice: ChosenTool) -> str:
        if not self._can_choose(choice):
            raise cannot_force(choice.type)
        if choice.type == SEARCH:
            return SEARCH
        if choice.name is None:
            raise ApiError("tool_choice needs the tool's name, beside its type.", param="tool_choice.name")
        client_tool = self.client_tool(function_name(choice.name, choice.namespace))
        return function_name(client_tool.name, client_tool.namespace)

    def _add_namespace(self, namespace: ResponsesTool, where: str, source: ToolSource) -> list[Tool]:
        name = required_string(namespace, "name", where)
        members = namespace.get("tools") or ()
        # Its description has no place of its own in a prompt, so it goes before that of the first tool shown.
        first = next((at for at, tool in enumerate(members) if not _waits(tool, source)), 0)
        added = []
        for at, tool in enumerate(members):
            preface = namespace.get("description") if at == first else None
            added += self._add_tool(tool, f"{where}.tools[{at}]", source, name, preface)
        return added

    def _add_search(self, search: ResponsesTool, source: ToolSource) -> list[Tool]:
        if SEARCH in self._tools and not self._has_search:
            self.adjusted |= left_out([SEARCH])  # A function has its name.
            return []
        description = search.get("description") or _SEARCH_DESCRIPTION
        tool = Tool(SEARCH, description, search.get("parameters") or _SEARCH_PARAMETERS)
        return self._put(tool, ClientTool(SEARCH, is_search=True), source)

    def _add_tool(
        self,
        tool: NamespaceMember,
        where: str,
        source: ToolSource,
        namespace: str | None = None,
        preface: str | None = None,
    ) -> list[Tool]:
        if tool["type"] not in _CALLABLE:
            self.adjusted |= left_out([tool["type"]])
            return []
        client_tool = ClientTool(
            required_string(tool, "name", where), namespace, custom=tool["type"] == "custom"
        )
        name = function_name(client_tool.name, namespace)
        if name == SEARCH and self._has_search:
            self.adjusted |= left_out([SEARCH])
        description = tool.get("description") or None
        if client_tool.custom:
            bare = custom_tool(name, description, _grammar(tool.get("format") or {}, f"{where}.format"))
        else:
            bare = Tool(name, description, tool.get("parameters") or None, tool.get("strict") or None)
        return self._put(bare, client_tool, source, preface, waits=_waits(tool, source))

    def _put(
        self,
        bare: Tool,
        client_tool: ClientTool,
        source: ToolSource,
        preface: str | None = None,
        *,
        waits: bool = False,
    ) -> list[Tool]:
        """Add one tool, and return it unless it waits."""
        name, earlier = bare.name, self._tools.get(bare.name)
        description = "\n\n".join(filter(None, (preface, bare.description))) or None
        tool = replace(bare, description=description, deferred=waits or source != "tools")
        # Sent again by an item, a tool of the prompt's top must stay there, and as it is if it can.
        if earlier is None or source == "tools":
            self._tools[name] = tool
            for names in (self._deferred, self._waiting):
                (names.add if waits else names.discard)(name)
        elif bare != self._bare[name]:
            self._tools[name] = replace(tool, deferred=earlier.deferred)
        if not waits:
            self._waiting.discard(name)
        self._bare[name] = bare
        self._client_tools[name] = client_tool
        self._shown_names.setdefault(client_tool.name, set()).add(name)
        if len(self._tools) > limits.MAX_TOOLS:
            raise ApiError(f"The limit is {limits.MAX_TOOLS} tools, in all namespaces.", param="tools")
        return [] if waits else [tool]


def _grammar(form: CustomToolFormat, where: str) -> InputGrammar | None:
    if form.get("type") != "grammar" and not form.get("definition"):
        return None
    return input_grammar(form.get("syntax"), form.get("definition"), where)


def is_client_search(tool: ResponsesTool) -> bool:
    return tool["type"] == SEARCH and tool.get("execution") == "client"


def _waits(tool: NamespaceMember, source: ToolSource) -> bool:
    """Whether a tool is deferred. Those that a search has found still say so."""
    return bool(tool.get("defer_loading")) and source != "tool_search_output"


def function_name(name: str, namespace: str | None) -> str:
    """The name that the model is shown for a tool, since chat templates have no namespaces.

    `functions` is the namespace that tools are in by default.
    """
    if not namespace or namespace == "functions":
        return name
    return f"{namespace.rstrip('_')}__{name}"
