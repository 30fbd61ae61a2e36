"""Tell whether a template renders a tool whole.

Some templates print a tool as JSON. The others rewrite its schema, as TypeScript for instance, and skip the
keywords that they don't know. What one skips depends on how the keywords are nested, so no list of traits
could describe it. The tool itself is rendered, and the prompt must pass two checks:

- It has every word of the tool's descriptions, property names, values and limits, as often as the tool does.
- It changes when a part of the schema that has no words of its own, such as `anyOf`, is taken out.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from app.json_types import JsonObject
from app.prompt.tools.tool_schemas import map_children, subschemas, without
from app.work import checkpoint
from parsers.schema.keywords import Holds, keywords_holding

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


def prints_schemas_as_they_are(render: RenderTool) -> bool:
    prompt = render(function_tool("moor", "Moors.", _HARD_SCHEMA))
    return " ".join(_WORD.findall(_plain(json.dumps(_HARD_SCHEMA)))) in " ".join(
        _WORD.findall(_plain(prompt))
    )


def function_tool(name: str, description: str, parameters: JsonObject) -> JsonObject:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


class Coverage:
    """Checks the forms of one tool, and counts the prompts that this takes."""

    def __init__(self, render: RenderTool, name: str) -> None:
        self._render_tool = render
        self.renders = 0
        self._empty = _plain(self._render(function_tool(name, "", {"type": "object", "properties": {}})))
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
