"""What one subschema's own keywords say. A keyword of the wrong shape says nothing."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, TypeAlias

Keywords: TypeAlias = Mapping[str, Any]
Types: TypeAlias = frozenset[str]

ALL_TYPES: Types = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
# Clients write these for JSON Schema's own names.
_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_ALIASES |= {"list": "array", "tuple": "array", "double": "number"}
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}
_MAX_TYPE_NAMES = 32
_MAX_PATTERNS = 256
# Of an object's required keys, this many are read.
MAX_REQUIRED = 256


def json_type(value: object) -> str:
    return _name_of(type(value))


def _name_of(kind: type) -> str:
    if issubclass(kind, bool):
        return "boolean"
    if issubclass(kind, int | float):
        return "number"
    if issubclass(kind, str):
        return "string"
    if issubclass(kind, Mapping):
        return "object"
    if kind is type(None):
        return "null"
    return "array"


class Facts:
    """What a subschema's lists come to. They may be long, so they are read once."""

    __slots__ = ("implied_types", "listed_strings", "required", "stated_types")

    def __init__(self, keywords: Keywords) -> None:
        self.stated_types = self.implied_types = stated_types(keywords)
        if self.stated_types == ALL_TYPES:
            # A schema that only has `properties`, say, is taken to mean an object.
            implied = _types(name for keyword, name in _IMPLIED.items() if keyword in keywords)
            self.implied_types = implied or ALL_TYPES
        self.listed_strings = {each for each in choices(keywords) if isinstance(each, str)}
        required = list_at(keywords, "required")[:MAX_REQUIRED]
        self.required = dict.fromkeys(key for key in required if isinstance(key, str))


def stated_types(keywords: Keywords) -> Types:
    """The types that `type`, `enum` and `const` leave."""
    written = list_at(keywords, "type")[:_MAX_TYPE_NAMES] or [keywords.get("type")]
    lowered = [name[:16].lower() for name in written if isinstance(name, str)]
    named = _types(_ALIASES.get(name, name) for name in lowered)
    listed = _types(map(_name_of, set(map(type, choices(keywords)))))
    if named and listed:
        # An optional enum is often written with null among its types, but not among its values.
        return named & (listed | {"null"})
    return named or listed or ALL_TYPES


def _types(names: Iterable[str]) -> Types:
    types = ALL_TYPES.intersection(names)
    if "number" in types:
        return types | {"integer"}
    return types


def choices(keywords: Keywords) -> list[Any]:
    if "const" in keywords:
        return [keywords["const"]]
    return list_at(keywords, "enum")


def declares(keywords: Keywords, key: str) -> bool:
    return key in _mapping_at(keywords, "properties")


def properties(keywords: Keywords) -> Mapping[str, Any]:
    return _mapping_at(keywords, "properties")


def member_schemas(keywords: Keywords, key: str) -> list[Any]:
    """The schemas of which one describes this member."""
    if declares(keywords, key):
        return [keywords["properties"][key]]
    # A client's patterns are not run, since one can take for ever. So any of them may be the one.
    patterned = islice(_mapping_at(keywords, "patternProperties").values(), _MAX_PATTERNS)
    return [keywords.get("additionalProperties"), *patterned]


def leading_items(keywords: Keywords) -> list[Any]:
    # Before draft 2020-12, these stand in `items`, and the others in `additionalItems`.
    return list_at(keywords, "prefixItems") or list_at(keywords, "items")


def item_schema(keywords: Keywords, index: int) -> Any:
    leading = leading_items(keywords)
    if index < len(leading):
        return leading[index]
    if isinstance(keywords.get("items"), list):
        return keywords.get("additionalItems")
    return keywords.get("items")


def list_at(keywords: Keywords, keyword: str) -> list[Any]:
    if isinstance(value := keywords.get(keyword), list):
        return value
    return []


def _mapping_at(keywords: Keywords, keyword: str) -> Mapping[str, Any]:
    if isinstance(value := keywords.get(keyword), Mapping):
        return value
    return {}
