"""The tools of a Responses request as plain functions, and the way back from a function's name."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, Required

from pydantic import BaseModel, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from app.api import hosted, limits
from app.api.tools import tool_use
from app.api.turns import Json, needed
from app.errors import Refusal
from app.generation.constraints import ToolUse

Name = Annotated[str, Field(min_length=1, max_length=256)]
_CALLABLE = ("function", "custom")
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
}


class CustomToolFormat(TypedDict, total=False):
    type: str
    syntax: str
    definition: str


@with_config(ConfigDict(extra="allow"))
class ResponsesTool(TypedDict, total=False):
    """A `function`, a `custom` tool or a `namespace` of them. Other types are left out."""

    type: Required[str]
    name: Name | None
    description: str | None
    parameters: Json | None
    strict: bool | None
    format: CustomToolFormat | None
    tools: "Annotated[list[ResponsesTool], Field(max_length=limits.MAX_TOOLS)] | None"


class ResponsesToolChoice(BaseModel):
    """One tool, or with the type `allowed_tools` a list of them."""

    type: str
    name: Name | None = None
    namespace: Name | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list["ResponsesToolChoice"] | None = Field(None, max_length=limits.MAX_TOOLS)


ToolChoice = Literal["auto", "none", "required"] | ResponsesToolChoice


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


def function_name(name: str, namespace: str | None) -> str:
    """Chat templates have no namespaces. `functions` is the one that tools are in by default."""
    return name if namespace in (None, "", "functions") else f"{str(namespace).rstrip('_')}__{name}"


class Toolbox:
    def __init__(self) -> None:
        self.adjusted: dict[str, object] = {}
        self._functions: dict[str, Json] = {}
        self._callees: dict[str, Callee] = {}

    @property
    def definitions(self) -> list[Json]:
        return [{"type": "function", "function": function} for function in self._functions.values()]

    def add(self, tools: Iterable[ResponsesTool], where: str) -> None:
        for at, tool in enumerate(tools):
            if tool["type"] != "namespace":
                self._add(tool, f"{where}[{at}]")
                continue
            namespace, about = needed(tool, "name", f"{where}[{at}]"), tool.get("description")
            for place, member in enumerate(tool.get("tools") or ()):
                self._add(member, f"{where}[{at}].tools[{place}]", namespace, None if place else about)

    def callee(self, called: str) -> Callee:
        """Prompts speak of a tool without its namespace, so models call it that way too."""
        if called in self._callees:
            return self._callees[called]
        alike = [callee for callee in self._callees.values() if callee.name == called]
        return alike[0] if len(alike) == 1 else Callee(called)

    def use(self, choice: ToolChoice, parallel: bool) -> ToolUse | None:
        if isinstance(choice, str):
            return tool_use(self.definitions, choice, None, parallel)
        if choice.type != "allowed_tools":
            return tool_use(self.definitions, "required", self._chosen(choice), parallel)
        listed = choice.tools or []
        names = [self._chosen(each) for each in listed if each.type in _CALLABLE]
        if listed and not names and choice.mode == "required":
            raise hosted.cannot_force(listed[0].type)
        return tool_use(self.definitions, choice.mode or "auto", None, parallel, names)

    def _chosen(self, choice: ResponsesToolChoice) -> str:
        if choice.type not in _CALLABLE:
            raise hosted.cannot_force(choice.type)
        if choice.name is None:
            raise Refusal("tool_choice needs the tool's name, beside its type.", param="tool_choice.name")
        callee = self.callee(function_name(choice.name, choice.namespace))
        return function_name(callee.name, callee.namespace)

    def _add(
        self, tool: ResponsesTool, where: str, namespace: str | None = None, preface: str | None = None
    ) -> None:
        if tool["type"] not in _CALLABLE:
            self.adjusted |= hosted.left_out([tool["type"]])
            return
        callee = Callee(needed(tool, "name", where), namespace, tool["type"] == "custom")
        name = function_name(callee.name, namespace)
        function: dict[str, Any] = {
            "name": name,
            "description": "\n\n".join(filter(None, (preface, tool.get("description"), self._syntax(tool)))),
            "parameters": _FREE_TEXT if callee.custom else tool.get("parameters"),
            "strict": tool.get("strict"),
        }
        self._functions[name] = {key: value for key, value in function.items() if value}
        self._callees[name] = callee
        if len(self._functions) > limits.MAX_TOOLS:
            raise Refusal(f"The limit is {limits.MAX_TOOLS} tools, in all namespaces.", param="tools")

    def _syntax(self, tool: ResponsesTool) -> str | None:
        """The model is shown a custom tool's grammar, but isn't held to it."""
        form = tool.get("format") or {}
        if not form.get("definition"):
            return None
        self.adjusted["tools.format"] = "text"
        return f"The input must match this {form.get('syntax', 'lark')} grammar:\n{form['definition']}"
