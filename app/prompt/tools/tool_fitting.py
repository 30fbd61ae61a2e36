"""Choose each tool's form for one template, so that the template renders all of it.

A template that prints schemas as JSON gets the tools as they came. The others rewrite a schema, as TypeScript
for instance, and skip the keywords that they don't know. Every template prints descriptions, though. So ever
plainer forms of a tool are tried, in which more and more of the schema is written there, as JSON.

What a template skips depends on how the keywords are nested, so no list of capabilities could describe it.
The form itself is rendered, and it is whole if the prompt passes two checks:

- It has every word of the tool's descriptions, property names, values and limits, as often as the tool does.
- It changes when a part of the schema that has no words of its own, such as `anyOf`, is taken out.

That takes several prompts, and an agent sends the same tools with each request, so the choice is cached.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from app.cache import SharedCache
from app.json_types import JsonObject
from app.prompt.prompt_limits import TooMuchWork
from app.prompt.tools.tool_schemas import encoded_within_limits, map_children, simplified, subschemas, without
from app.work import checkpoint
from parsers.schema import Schema, json_type
from parsers.schema.keywords import Holds, keywords_holding

# About the memory of a cached tool's objects, for each character of their JSON.
_BYTES_PER_CHARACTER = 10
_ENTRY_OVERHEAD_CHARACTERS = 100
# When a request's tools have taken this many prompts, the rest get their plainest form. A long prompt counts
# as several.
_MAX_RENDERS = 4000
# A larger tool gets its plainest form at once. Any other takes several prompts, and a copy for each.
_MAX_FITTED_BYTES = 2**17
# These tell the model nothing that the rest of the schema doesn't.
_UNSAID = ("title", "$schema")
# Each parameter's form takes a few prompts to find. Past this many, the rest get their plainest.
_MAX_TRIED_PARAMETERS = 48

_IsWhole = Callable[[JsonObject], bool]

_WITH_WORDS = keywords_holding(Holds.TEXT, Holds.NUMBER, Holds.COUNT).union(
    ("description", "enum", "const", "default", "examples")
)
_STRUCTURE = frozenset(
    {"$ref", "$defs", "definitions", "anyOf", "oneOf", "allOf", "not", "if", "nullable", "uniqueItems"}
    | {"items", "prefixItems", "additionalProperties", "patternProperties"}
)
# A property with such a name may be taken for the keyword, which the prompt has anyway.
_KEYWORD_NAMES = frozenset({"type", "description", "properties", "required", "nullable", "items", "enum"})
_WORD = re.compile(r"[^\W_]+")
_ESCAPE = re.compile(r"\\+(?:[nrtbf]|u([0-9a-fA-F]{4}))")
# A template may join two texts with nothing between them. So a few words may be found inside others.
_MAX_JOINED_WORDS = 200
_SHORTEST_JOINED_WORD = 3
# A prompt counts once more for each such length of its tool. Once one tool has taken all its prompts, no
# further form of it passes.
_BYTES_PER_RENDER = 2048
_MAX_RENDERS_PER_TOOL = 2000

# Gives the prompt for a question with this one tool, or "" when the template refuses it.
RenderTool = Callable[[JsonObject], str]

# Its keys are sorted, since some templates sort them.
_HARD_SCHEMA = {
    "$defs": {"Quay": {"properties": {"bollard": {"enum": [1, 7], "type": "integer"}}, "type": "object"}},
    "description": "Fathom.",
    "properties": {
        "berth": {"anyOf": [{"$ref": "#/$defs/Quay"}, {"type": "null"}], "default": 3},
        "cleat": True,
        "davit": {"items": {"minimum": 2}, "type": ["array", "null"]},
    },
    "type": "object",
}


class _Choice(NamedTuple):
    """A tool's form, and the renderings that it took to find."""

    form: JsonObject
    renders: int


class ToolFitter:
    """Chooses the form of each tool for one template. Safe to use from any thread."""

    def __init__(self, render: RenderTool) -> None:
        self._render = render
        self.rewrites_schemas = not _prints_schemas_as_they_are(render)
        self._choices = SharedCache[_Choice]()

    def fit(self, tools: list[JsonObject], *, scope: str = "", cached_only: bool = False) -> list[JsonObject]:
        """Each tool in its first form that is rendered whole.

        The cache keeps scopes apart. With `cached_only`, a new tool raises `TooMuchWork`.
        """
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
                forms.append(_plainest_form(tool))
        return forms

    def _choice(self, tool: JsonObject, text: bytes, scope: str, *, cached_only: bool) -> _Choice:
        if choice := self._choices.get((scope, text)):
            return choice
        if cached_only:
            raise TooMuchWork
        coverage = _Coverage(self._render, tool["function"]["name"])
        choice = _Choice(_first_whole_form(tool, coverage.is_whole), coverage.renders)
        size = len(text) + len(msgspec.json.encode(choice.form)) + _ENTRY_OVERHEAD_CHARACTERS
        self._choices.put((scope, text), choice, size * _BYTES_PER_CHARACTER)
        return choice


# The forms of a tool


def _first_whole_form(tool: JsonObject, is_whole: _IsWhole) -> JsonObject:
    return next(filter(is_whole, _forms(tool, is_whole)), None) or _plainest_form(tool)


def with_optional_fields(tool: JsonObject) -> JsonObject:
    """The tool with a description and parameters, if only empty ones, as some templates need."""
    function = dict(tool["function"])
    function.setdefault("description", "")
    function["parameters"] = {"type": "object", "properties": {}, **function.get("parameters", {})}
    return {**tool, "function": function}


def _plainest_form(tool: JsonObject) -> JsonObject:
    """The tool with no parameters, and its whole schema in its description."""
    function = with_optional_fields(tool)["function"]
    description = _noted(function["description"], "Parameters", function["parameters"])
    return _function_tool(function["name"], description, {"type": "object", "properties": {}, "required": []})


def _forms(tool: JsonObject, is_whole: _IsWhole) -> Iterator[JsonObject]:
    """The forms of a tool, from the one that was sent to the plainer ones."""
    yield tool
    function = with_optional_fields(tool)["function"]
    name, description = function["name"], function["description"]
    schema = {"type": "object", "properties": {}, **simplified(tool["function"].get("parameters", {}))}
    yield _function_tool(name, description, schema)
    if isinstance(schema["properties"], dict):
        yield _by_parameter(name, description, schema, is_whole)


def _by_parameter(name: str, description: str, schema: JsonObject, is_whole: _IsWhole) -> JsonObject:
    """The tool with each parameter in its first whole form, and all else in its description."""

    def shows(parameter: str, form: Any) -> bool:
        alone = {"type": "object", "properties": {parameter: form}, "required": []}
        return is_whole(_function_tool(name, "", alone))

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
    return _function_tool(name, _noted(description, "More of the parameters", rest), parameters)


def _parameter_forms(schema: Any) -> list[Any]:
    """The forms of one parameter, from the schema that was sent to a type with a description."""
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
    """The description, followed by the schema as JSON."""
    if not schema:
        return description
    return f"{description} {label}: {json.dumps(schema, ensure_ascii=False)}".lstrip()


# Whether a form is rendered whole


def _prints_schemas_as_they_are(render: RenderTool) -> bool:
    prompt = render(_function_tool("moor", "Moors.", _HARD_SCHEMA))
    return " ".join(_WORD.findall(_plain(json.dumps(_HARD_SCHEMA)))) in " ".join(
        _WORD.findall(_plain(prompt))
    )


def _function_tool(name: str, description: str, parameters: JsonObject) -> JsonObject:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


class _Coverage:
    """Checks the forms of one tool, and counts the prompts that this takes."""

    def __init__(self, render: RenderTool, name: str) -> None:
        self._render_tool = render
        self.renders = 0
        self._empty = _plain(self._render(_function_tool(name, "", {"type": "object", "properties": {}})))
        self._own_words = Counter(_WORD.findall(self._empty))

    def is_whole(self, tool: JsonObject) -> bool:
        if self.renders >= _MAX_RENDERS_PER_TOOL:
            return False
        prompt = self._render(tool)
        function = tool["function"]
        if not prompt or not self._has_words(_plain(prompt), _plain(" ".join(_texts(function)))):
            return False
        return all(
            self._render({**tool, "function": {**function, "parameters": reduced}}) != prompt
            for reduced in _reductions(function.get("parameters"))
        )

    def _render(self, tool: JsonObject) -> str:
        checkpoint()
        self.renders += 1 + len(msgspec.json.encode(tool)) // _BYTES_PER_RENDER
        return self._render_tool(tool)

    def _has_words(self, prompt: str, said: str) -> bool:
        expected = Counter(_WORD.findall(said))
        missing = expected - (Counter(_WORD.findall(prompt)) - self._own_words)
        if len(missing) > _MAX_JOINED_WORDS:
            return False
        return all(self._is_joined(word, prompt, said) for word in missing)

    def _is_joined(self, word: str, prompt: str, said: str) -> bool:
        if len(word.encode()) < _SHORTEST_JOINED_WORD:
            return False
        return prompt.count(word) - self._empty.count(word) >= said.count(word)


def _plain(text: str) -> str:
    """The text without the differences of case and of escapes that templates make."""
    return _ESCAPE.sub(_unescaped, text).casefold()


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1]:
        return chr(int(escape[1], 16))
    return " "


def _texts(function: JsonObject) -> Iterator[str]:
    """The texts of a tool that a whole rendering has."""
    description = function.get("description", "")
    yield description
    for schema in subschemas(function.get("parameters")):
        for keyword, value in schema.items():
            if keyword == "properties" and isinstance(value, dict):
                yield from value
            # Generated schemas often repeat the tool's description.
            elif keyword in _WITH_WORDS and value != description:
                yield from _leaves(value)


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif value is not None:
        yield str(value)


def _reductions(root: Any) -> Iterator[Any]:
    """The schema without one of its keywords, and without one of its properties that is named like one."""
    keywords, names = set[str](), set[str]()
    for schema in subschemas(root):
        keywords.update(keyword for keyword in _STRUCTURE & schema.keys() if _says_something(schema, keyword))
        if isinstance(schema.get("properties"), dict):
            names.update(_KEYWORD_NAMES & schema["properties"].keys())
    for keyword in sorted(keywords):
        yield _without_keyword(root, keyword)
    for name in sorted(names):
        yield _without_property(root, name)


def _says_something(schema: JsonObject, keyword: str) -> bool:
    if keyword in ("nullable", "uniqueItems"):
        return schema[keyword] is True
    # `additionalProperties: false` is what a list of properties suggests in any case.
    return bool(schema[keyword]) and schema[keyword] is not True


def _without_keyword(schema: Any, keyword: str) -> Any:
    if not isinstance(schema, dict):
        return schema
    return map_children(without(schema, keyword), lambda child: _without_keyword(child, keyword))


def _without_property(schema: Any, name: str) -> Any:
    if not isinstance(schema, dict):
        return schema
    if isinstance(schema.get("properties"), dict):
        schema = {**schema, "properties": without(schema["properties"], name)}
    return map_children(schema, lambda child: _without_property(child, name))
