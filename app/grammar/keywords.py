"""Checks the keywords of one subschema, and puts those of other drafts in the terms of 2020-12."""

import math
from typing import Annotated, Any, TypedDict

import msgspec

from app.grammar.rules import Unenforceable
from parsers.schema import ALL_TYPES, stated_types

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
# The keywords that hold one subschema, a list of them, and a map of them.
SINGLE = (
    *("not", "if", "then", "else", "items", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)
LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
MAPS = ("properties", "patternProperties", "dependentSchemas")
DYNAMIC = ("$dynamicRef", "$recursiveRef")

_Count = Annotated[float, msgspec.Meta(ge=0, multiple_of=1)]
_Schema = dict[str, Any] | bool
_COUNTS = [end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties", "Contains")]
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_KINDS: dict[str, Any] = {
    **dict.fromkeys(SINGLE, _Schema),
    **dict.fromkeys(LISTS, Annotated[list[_Schema], msgspec.Meta(min_length=1)]),
    **dict.fromkeys(MAPS, dict[str, _Schema]),
    **dict.fromkeys(("$ref", *DYNAMIC, "pattern", "format"), str),
    **dict.fromkeys(_COUNTS, _Count),
    **dict.fromkeys((*_BOUNDS, *_BOUNDS.values()), float),
    "type": list[str],
    "const": Any,
    "enum": list[Any],
    "prefixItems": list[_Schema],
    "required": list[str],
    "dependentRequired": dict[str, list[str]],
    "uniqueItems": bool,
    "multipleOf": Annotated[float, msgspec.Meta(gt=0)],
}
_Keywords = TypedDict("_Keywords", _KINDS, total=False)  # type: ignore[misc]
_NESTING = {*SINGLE, *LISTS, *MAPS, "dependencies"}
# Beside one of these, what is left unevaluated depends on other subschemas.
_IN_PLACE = {"$ref", *DYNAMIC, "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "contains"}


def fingerprint(schema: Any) -> object:
    """Equal for subschemas that differ only in annotations. One that holds others is equal only to itself."""
    if not isinstance(schema, dict) or not _NESTING.isdisjoint(schema):
        return id(schema)
    return repr([item for item in schema.items() if item[0] in _KINDS or item[0] == "nullable"])


def read_keywords(schema: Any, path: str) -> dict[str, Any]:
    """Only those that constrain a value. `type` is always a list."""
    if schema is True:
        return {}
    if schema is False:
        return {"enum": []}
    if not isinstance(schema, dict):
        raise Unenforceable(f"the schema at {path} is not an object")
    # Some libraries write null for every keyword that is not set.
    given = {key: value for key, value in schema.items() if value is not None or key == "const"}
    _modernise(given)
    keywords = {key: value for key, value in given.items() if key in _KINDS}
    try:
        msgspec.convert(keywords, _Keywords)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Unenforceable(f"the schema at {path} is not valid JSON Schema: {error}") from None
    if "type" in keywords:
        keywords["type"] = sorted({each for name in keywords["type"] for each in _types_named(name, path)})
    for value in (*keywords.values(), *keywords.get("enum", ())):
        if isinstance(value, float) and not math.isfinite(value):
            raise Unenforceable(f"the schema at {path} holds a number that is not finite")
    if keywords.get("not") in ({}, True) or keywords.get("type") == []:
        return {"enum": []}
    return _simplified(keywords)


def _types_named(name: str, path: str) -> frozenset[str]:
    """As the parser reads the name: "number" includes "integer", and "int" is one."""
    types = stated_types({"type": name})
    if types == ALL_TYPES:
        raise Unenforceable(f"the schema at {path} has the type {name[:40]!r}, which is not a JSON type")
    return types


def _modernise(schema: dict[str, Any]) -> None:
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    if schema.get("nullable") is True and isinstance(schema.get("type"), list):
        schema["type"] = [*schema["type"], "null"]
    for inclusive, exclusive in _BOUNDS.items():
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    if isinstance(dependencies := schema.get("dependencies"), dict):
        lists = {key: value for key, value in dependencies.items() if isinstance(value, list)}
        schema.setdefault("dependentRequired", lists)
        schema.setdefault("dependentSchemas", {k: v for k, v in dependencies.items() if k not in lists})


def _simplified(keywords: dict[str, Any]) -> dict[str, Any]:
    for name in ("uniqueItems", "prefixItems", "dependentRequired", "dependentSchemas"):
        if not keywords.get(name):
            keywords.pop(name, None)
    if "required" in keywords:
        keywords["required"] = list(dict.fromkeys(keywords["required"]))
    if _IN_PLACE.isdisjoint(keywords):
        for unevaluated, rest in (
            ("unevaluatedProperties", "additionalProperties"),
            ("unevaluatedItems", "items"),
        ):
            if unevaluated in keywords:
                keywords.setdefault(rest, keywords.pop(unevaluated))
    return keywords
