"""Measure, walk and simplify the schemas of a request's tools.

A parser reads a tool's schema in the task that reads the engine, when the tool is first called. For a usual
schema that takes microseconds, and nothing at all for a tool that is never called. A large one is indexed
while the request is planned, in a thread.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from app.json_types import JsonObject, count_marks
from app.prompt.chat_messages import Tool
from app.prompt.prompt_limits import PromptError, TooMuchWork
from app.work import checkpoint
from parsers import Tools
from parsers.schema import References, Scope
from parsers.schema.keywords import HOLD_NAMED_SCHEMAS, HOLD_SCHEMAS

DEFINITIONS = ("$defs", "definitions")
# Definitions that use each other twice double in size at each level. Inlining may add this many times the
# schema's own length, and `_FREE_GROWTH` characters besides.
_MAX_GROWTH = 2
_FREE_GROWTH = 4096
# For all the tools of a request. Real schemas of either size have about a million tokens.
MAX_SCHEMA_BYTES = 2**23
MAX_SCHEMA_MARKS = 2**18
# A schema within these is read in under 20 ms, whatever it holds.
_MAX_UNINDEXED_BYTES = 2**16
_MAX_UNINDEXED_BYTES_WITH_REFERENCES = 2**13


def indexed_tools(tools: Sequence[Tool], *, on_loop: bool) -> Tools:
    """The tools as all the parsers of a request share them, with large schemas indexed.

    With `on_loop`, a large schema raises `TooMuchWork`.
    """
    shared = Tools({tool.name: tool.parameters or {} for tool in tools})
    schemas = [tool.parameters for tool in tools]
    for tool, text in zip(tools, encoded_within_limits(schemas), strict=True):
        if len(text) > _MAX_UNINDEXED_BYTES_WITH_REFERENCES and _is_large(text):
            if on_loop:
                raise TooMuchWork
            shared.index(tool.name, checkpoint)
    return shared


def _is_large(text: bytes) -> bool:
    return len(text) > _MAX_UNINDEXED_BYTES or b'"$' in text


def encoded_within_limits(schemas: Iterable[Any]) -> list[bytes]:
    """The JSON of each. Raises `PromptError` if together they are too large to be read."""
    texts = list(map(msgspec.json.encode, schemas))
    size = sum(map(len, texts))
    if size > MAX_SCHEMA_BYTES or (
        size > MAX_SCHEMA_MARKS and sum(map(count_marks, texts)) > MAX_SCHEMA_MARKS
    ):
        raise PromptError(
            f"The tools are too large. Together they may have {MAX_SCHEMA_BYTES} bytes of JSON, "
            f"and {MAX_SCHEMA_MARKS} brackets and commas.",
            param="tools",
        )
    return texts


def subschemas(schema: Any) -> Iterator[JsonObject]:
    """The schema and all within it, except those that are booleans."""
    waiting = [schema]
    while waiting:
        each = waiting.pop()
        if isinstance(each, list):
            waiting += each
        elif isinstance(each, dict):
            yield each
            for keyword, value in each.items():
                if keyword in HOLD_SCHEMAS:
                    waiting.append(value)
                elif keyword in HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                    waiting += value.values()


def map_children(schema: JsonObject, change: Callable[[Any], Any]) -> JsonObject:
    """A copy in which each schema directly within this one is changed."""
    checkpoint()
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            changed[keyword] = {name: change(child) for name, child in value.items()}
        elif keyword in HOLD_SCHEMAS and isinstance(value, list):
            changed[keyword] = [change(child) for child in value]
        elif keyword in HOLD_SCHEMAS:
            changed[keyword] = change(value)
    return changed


def simplified(schema: JsonObject) -> JsonObject:
    """The same schema with its references inlined, `allOf` merged, and `anyOf` with null as `nullable`.

    One whose references can't all be inlined is returned as it is, so that they still lead somewhere.
    """
    try:
        return _Inliner(schema).root()
    except (_CannotInline, RecursionError):
        return schema


class _CannotInline(Exception):
    """A reference leads nowhere, or to itself, or makes the schema too long."""


class _Inliner:
    """Simplifies one schema, with each reference replaced by its target."""

    def __init__(self, schema: JsonObject) -> None:
        self._schema = schema
        self._references = References(schema)
        self._room = _MAX_GROWTH * len(json.dumps(schema)) + _FREE_GROWTH
        # The ids of the schemas that references have led to, and of those that are being inlined.
        self._used: set[int] = set()
        self._open = {id(schema)}

    def root(self) -> JsonObject:
        body = {keyword: value for keyword, value in self._schema.items() if keyword not in DEFINITIONS}
        result: JsonObject = self._inline(body, None)
        # A definition that nothing refers to is still something that the client said.
        for keyword in DEFINITIONS:
            if isinstance(named := self._schema.get(keyword), dict):
                unused = {name: each for name, each in named.items() if id(each) not in self._used}
                if unused:
                    result |= map_children({keyword: unused}, lambda each: self._inline(each, None))
        return result

    def _inline(self, schema: Any, scope: Scope) -> Any:
        if not isinstance(schema, dict):
            return schema
        result = map_children(schema, lambda child: self._inline(child, self._references.enter(child, scope)))
        if isinstance(schema.get("$ref"), str):
            del result["$ref"]
            target = self._target(schema, scope)
            result = _merged([result, target]) or {"allOf": [result, target]}
        return _without_null_branch(_without_all_of(result))

    def _target(self, schema: JsonObject, scope: Scope) -> JsonObject:
        target, target_scope = self._references.follow(schema, "$ref", scope)
        self._room -= len(json.dumps(target))
        if not isinstance(target, dict) or id(target) in self._open or self._room < 0:
            raise _CannotInline
        self._used.add(id(target))
        self._open.add(id(target))
        inlined: JsonObject = self._inline(target, target_scope)
        self._open.remove(id(target))
        return inlined


def _without_all_of(schema: JsonObject) -> JsonObject:
    if not isinstance(schema.get("allOf"), list):
        return schema
    return _merged([without(schema, "allOf"), *schema["allOf"]]) or schema


def _without_null_branch(schema: JsonObject) -> JsonObject:
    for keyword in ("anyOf", "oneOf"):
        match schema.get(keyword):
            case [other, {"type": "null", **said}] | [{"type": "null", **said}, other] if not said:
                return _merged([without(schema, keyword), other, {"nullable": True}]) or schema
    return schema


def without(schema: JsonObject, *keywords: str) -> JsonObject:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def _merged(schemas: list[Any]) -> JsonObject | None:
    """One schema that says what all these say. None if two of them disagree on a keyword."""
    merged: JsonObject = {}
    for schema in schemas:
        if not isinstance(schema, dict):
            return None
        for keyword, value in schema.items():
            if keyword not in merged:
                merged[keyword] = value
                continue
            match keyword, merged[keyword], value:
                case _, first, second if first == second or keyword == "title":
                    pass
                case "description", str(first), str(second):
                    merged[keyword] = f"{first} {second}"
                case "required", list(first), list(second):
                    merged[keyword] = first + second
                case "properties", dict(first), dict(second) if first.keys().isdisjoint(second):
                    merged[keyword] = first | second
                case _:
                    return None
    return merged
