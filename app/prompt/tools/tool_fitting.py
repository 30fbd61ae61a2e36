"""Choose each tool's form for one template.

Every template prints descriptions. So what one can't render of a schema is written there, as JSON.

A template that prints schemas as they are gets the tools as they came. For any other, `forms.py` offers forms
of a tool until `coverage.py` finds one whole. That takes several prompts, and an agent sends the same tools
with each request, so the choice is cached.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from app.cache import SizedCache
from app.json_types import JsonObject
from app.prompt.prompt_limits import TooMuchWork
from app.prompt.tools.tool_coverage import Coverage, RenderTool, function_tool, prints_schemas_as_they_are
from app.prompt.tools.tool_schemas import encoded_within_limits, simplified, without
from app.work import checkpoint
from parsers.schema import Schema, json_type

# These tell the model nothing that the rest of the schema doesn't.
_UNSAID = ("title", "$schema")
# Each parameter's form takes a few prompts to find. Past this many, the rest get their plainest.
_MAX_TRIED_PARAMETERS = 48

IsWhole = Callable[[JsonObject], bool]


def first_whole_form(tool: JsonObject, is_whole: IsWhole) -> JsonObject:
    return next(filter(is_whole, _forms(tool, is_whole)), None) or plainest_form(tool)


def with_optional_fields(tool: JsonObject) -> JsonObject:
    """Some templates can't render a tool that has no description or no parameters."""
    function = dict(tool["function"])
    function.setdefault("description", "")
    function["parameters"] = {"type": "object", "properties": {}, **function.get("parameters", {})}
    return {**tool, "function": function}


def plainest_form(tool: JsonObject) -> JsonObject:
    function = with_optional_fields(tool)["function"]
    description = _noted(function["description"], "Parameters", function["parameters"])
    return function_tool(function["name"], description, {"type": "object", "properties": {}, "required": []})


def _forms(tool: JsonObject, is_whole: IsWhole) -> Iterator[JsonObject]:
    yield tool
    function = with_optional_fields(tool)["function"]
    name, description = function["name"], function["description"]
    schema = {"type": "object", "properties": {}, **simplified(tool["function"].get("parameters", {}))}
    yield function_tool(name, description, schema)
    if isinstance(schema["properties"], dict):
        yield _by_parameter(name, description, schema, is_whole)


def _by_parameter(name: str, description: str, schema: JsonObject, is_whole: IsWhole) -> JsonObject:
    """Each parameter gets its first whole form. All else goes into the tool's description."""

    def shows(parameter: str, form: Any) -> bool:
        alone = {"type": "object", "properties": {parameter: form}, "required": []}
        return is_whole(function_tool(name, "", alone))

    shown: JsonObject = {}
    unshown: JsonObject = {}
    for position, (parameter, given) in enumerate(schema["properties"].items()):
        forms = _parameter_forms(given)
        if position < _MAX_TRIED_PARAMETERS:
            forms = next(([form] for form in forms if shows(parameter, form)), [])
        if forms:
            shown[parameter] = forms[-1]
        else:
            unshown[parameter] = given

    parameters = {"type": "object", "properties": shown, "required": []}
    rest = without(schema, "type", "properties", *_UNSAID)
    if isinstance(required := rest.get("required"), list) and all(isinstance(each, str) for each in required):
        parameters["required"] = [each for each in required if each in shown]
        rest["required"] = [each for each in required if each not in shown]
    rest["properties"] = unshown
    rest = {keyword: value for keyword, value in rest.items() if value and value != description}
    return function_tool(name, _noted(description, "More of the parameters", rest), parameters)


def _parameter_forms(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        described = {"description": "Any value." if schema else "Not allowed."}
        return [schema, described, {"type": "string", **described}]
    description = schema.get("description")
    rest = without(schema, *_UNSAID)
    if isinstance(description, str):
        del rest["description"]
    else:
        description = ""
    kind = _main_type(schema)
    if kind and rest.get("type") == kind:
        del rest["type"]
    noted = {"description": _noted(description, "Schema", rest)}
    forms = [schema, {**schema, "description": description}]
    if kind is None:
        return [*forms, noted, {"type": "object", **noted}]
    if kind == "array":
        return [*forms, {"type": kind, **noted}, {"type": kind, **noted, "items": {"type": "object"}}]
    return [*forms, {"type": kind, **noted}]


def _main_type(schema: JsonObject) -> str | None:
    """The type to show for a parameter: the first that it states, or else the only one that it implies."""
    if stated := _first_stated_type(schema):
        return stated
    implied = Schema.of(schema).types - {"null", "integer"}
    return min(implied) if len(implied) == 1 else None


def _first_stated_type(schema: Any) -> str | None:
    """The first type, other than null, in the client's own order and spelling."""
    match schema:
        case {"type": str(kind)}:
            kinds: list[Any] = [kind]
        case {"type": list(kinds)}:
            pass
        case {"anyOf": list(branches)} | {"oneOf": list(branches)} | {"allOf": list(branches)}:
            kinds = [_first_stated_type(branch) for branch in branches]
        case {"enum": list(values)}:
            kinds = [json_type(value) for value in values]
        case {"const": value}:
            kinds = [json_type(value)]
        case _:
            kinds = []
    return next((kind for kind in kinds if isinstance(kind, str) and kind != "null"), None)


def _noted(description: str, label: str, schema: JsonObject) -> str:
    if not schema:
        return description
    return f"{description} {label}: {json.dumps(schema, ensure_ascii=False)}".lstrip()


# The length of the cached tools' JSON. As Python objects they take about ten times as many bytes.
_CACHE_CHARACTERS = 2**22
_ENTRY_OVERHEAD_CHARACTERS = 100
# When a request's tools have taken this many prompts, the rest get their plainest form. A long prompt counts
# as several.
_MAX_RENDERS = 4000
# A larger tool gets its plainest form at once. Any other takes several prompts, and a copy for each.
_MAX_FITTED_BYTES = 2**17


class _Choice(NamedTuple):
    form: JsonObject
    renders: int


class ToolFitter:
    """Safe to use from any thread."""

    def __init__(self, render: RenderTool) -> None:
        self._render = render
        self.rewrites_schemas = not prints_schemas_as_they_are(render)
        self._choices = SizedCache[_Choice](_CACHE_CHARACTERS)

    def fit(self, tools: list[JsonObject], *, scope: str = "", cached_only: bool = False) -> list[JsonObject]:
        """The cache keeps scopes apart. With `cached_only`, a new tool raises `TooMuchWork`."""
        if not self.rewrites_schemas:
            return tools
        forms = []
        # A cached choice counts too, so that the same tools always give the same prompt.
        renders = 0
        for tool, text in zip(tools, encoded_within_limits(tools), strict=True):
            checkpoint()
            if renders < _MAX_RENDERS and len(text) <= _MAX_FITTED_BYTES:
                choice = self._choice(tool, text, scope, cached_only=cached_only)
                renders += choice.renders
                forms.append(choice.form)
            else:
                forms.append(plainest_form(tool))
        return forms

    def _choice(self, tool: JsonObject, text: bytes, scope: str, *, cached_only: bool) -> _Choice:
        if choice := self._choices.get((scope, text)):
            return choice
        if cached_only:
            raise TooMuchWork
        coverage = Coverage(self._render, tool["function"]["name"])
        choice = _Choice(first_whole_form(tool, coverage.is_whole), coverage.renders)
        size = len(text) + len(msgspec.json.encode(choice.form)) + _ENTRY_OVERHEAD_CHARACTERS
        self._choices.put((scope, text), choice, size)
        return choice
