"""JSON Schema's keywords, and the one rule by which they give a value its types.

The parser, the grammar and the prompt all ask here. A subschema that states no type has those that its
keywords imply: whoever writes `maxLength` means a string, although a validator would pass a number too. So
a grammar lets the model write only a string there, and a bare `12345` is read back as that string.

Schemas come from clients. A keyword whose value is of the wrong kind says nothing.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

Keywords: TypeAlias = Mapping[str, Any]
Types: TypeAlias = frozenset[str]

ALL_TYPES: Types = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
# Of an object's required keys, this many are read.
MAX_REQUIRED = 256
_MAX_TYPE_NAMES = 32
_MAX_PATTERNS = 256
# Clients write these for JSON Schema's own names.
_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_ALIASES |= {"list": "array", "tuple": "array", "double": "number"}
# OpenAPI's formats for numbers. Any other format is for strings.
_NUMBER_FORMATS = ("int32", "int64", "float", "double")


class Holds(Enum):
    """What a keyword's value is."""

    SCHEMA = auto()
    SCHEMA_LIST = auto()
    SCHEMA_MAP = auto()
    REFERENCE = auto()
    TEXT = auto()
    NUMBER = auto()
    COUNT = auto()
    FLAG = auto()
    KEY_LIST = auto()
    KEY_MAP = auto()


class Keyword(NamedTuple):
    """A keyword's kind of value, and the JSON type that it constrains and so implies, if only one."""

    holds: Holds
    implies: str | None


# The keywords of drafts 4 to 2020-12, but for annotations and for `type`, `enum` and `const`.
KEYWORDS = {
    name: Keyword(holds, implies)
    for implies, holds, names in (
        (None, Holds.SCHEMA, "not if then else additionalItems"),
        (None, Holds.SCHEMA_LIST, "allOf anyOf oneOf"),
        (None, Holds.SCHEMA_MAP, "$defs definitions"),
        (None, Holds.REFERENCE, "$ref $dynamicRef $recursiveRef"),
        (None, Holds.COUNT, "minContains maxContains"),
        ("object", Holds.SCHEMA, "additionalProperties propertyNames unevaluatedProperties"),
        ("object", Holds.SCHEMA_MAP, "properties patternProperties dependentSchemas"),
        ("object", Holds.COUNT, "minProperties maxProperties"),
        ("object", Holds.KEY_LIST, "required"),
        ("object", Holds.KEY_MAP, "dependentRequired dependencies"),
        ("array", Holds.SCHEMA, "items contains unevaluatedItems"),
        ("array", Holds.SCHEMA_LIST, "prefixItems"),
        ("array", Holds.COUNT, "minItems maxItems"),
        ("array", Holds.FLAG, "uniqueItems"),
        ("string", Holds.TEXT, "pattern format"),
        ("string", Holds.COUNT, "minLength maxLength"),
        ("number", Holds.NUMBER, "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"),
    )
    for name in names.split()
}


def keywords_holding(*kinds: Holds) -> frozenset[str]:
    return frozenset(name for name, keyword in KEYWORDS.items() if keyword.holds in kinds)


# A walk over a schema takes one subschema or a list under any of these, as `items` has had both.
HOLD_SCHEMAS = keywords_holding(Holds.SCHEMA, Holds.SCHEMA_LIST)
HOLD_NAMED_SCHEMAS = keywords_holding(Holds.SCHEMA_MAP)


@dataclass(frozen=True, slots=True)
class TypeConstraint:
    """What subschemas say of a value's type. Join those that must all hold with `&`, and options with `|`.

    A value fits a schema by fitting all the subschemas of one of its alternatives. If any of those states a
    type, the stated types are intersected. Otherwise the implied ones are united, and with none of those
    either, the value may have any type. The fields sum that up over all alternatives, so that these need
    not be multiplied out. With no field set, there is no alternative, and no value fits.
    """

    stated: Types = frozenset()
    implied: Types = frozenset()
    # Whether some alternative neither states nor implies a type.
    is_free: bool = False

    @classmethod
    def of(cls, keywords: Keywords) -> "TypeConstraint":
        """The constraint of one subschema's own keywords, without the subschemas that they bring in."""
        if (stated := stated_types(keywords)) is not None:
            return cls(stated=stated)
        implied = _types(
            filter(None, (_implied(name, keywords[name]) for name in KEYWORDS if name in keywords))
        )
        return cls(implied=implied, is_free=not implied)

    @property
    def types(self) -> Types:
        """The types that the value may have. Where "number" is among them, so is "integer"."""
        return ALL_TYPES if self.is_free else self.stated | self.implied

    def __or__(self, other: "TypeConstraint") -> "TypeConstraint":
        is_free = self.is_free or other.is_free
        return TypeConstraint(self.stated | other.stated, self.implied | other.implied, is_free)

    def __and__(self, other: "TypeConstraint") -> "TypeConstraint":
        stated = self.stated & other.stated
        # Beside an alternative that states no type, the other side's stated types hold as they are.
        if self._has_unstated:
            stated |= other.stated
        if other._has_unstated:
            stated |= self.stated
        if self._has_unstated and other._has_unstated:
            return TypeConstraint(stated, self.implied | other.implied, self.is_free and other.is_free)
        return TypeConstraint(stated)

    @property
    def _has_unstated(self) -> bool:
        return self.is_free or bool(self.implied)


ANY_TYPE = TypeConstraint(is_free=True)


class KeywordSummary:
    """A subschema's types, listed strings and required keys, read once because their lists may be long."""

    __slots__ = ("listed_strings", "required", "type_constraint")

    def __init__(self, keywords: Keywords) -> None:
        self.type_constraint = TypeConstraint.of(keywords)
        self.listed_strings = {each for each in choices(keywords) if isinstance(each, str)}
        required = list_at(keywords, "required")[:MAX_REQUIRED]
        self.required = dict.fromkeys(key for key in required if isinstance(key, str))


def stated_types(keywords: Keywords) -> Types | None:
    """The types that `type`, `enum` and `const` leave, or None if they say nothing."""
    written = list_at(keywords, "type")[:_MAX_TYPE_NAMES] or [keywords.get("type")]
    lowered = [name[:16].lower() for name in written if isinstance(name, str)]
    named = _types(_ALIASES.get(name, name) for name in lowered)
    listed = _types(map(_name_of, set(map(type, choices(keywords)))))
    if named and listed:
        # An optional enum is often written with null among its types, but not among its values.
        return named & (listed | {"null"})
    return named or listed or None


def _implied(name: str, value: Any) -> str | None:
    """The type that one keyword implies. Draft 3's `"required": true` implies none, and nor does a null."""
    holds, implies = KEYWORDS[name]
    if name == "format" and value in _NUMBER_FORMATS:
        return "number"
    match holds, json_type(value):
        case (
            (Holds.SCHEMA, "object" | "boolean" | "array")
            | (Holds.SCHEMA_MAP | Holds.KEY_MAP, "object")
            | (Holds.SCHEMA_LIST | Holds.KEY_LIST, "array")
            | (Holds.NUMBER | Holds.COUNT, "number")
            | (Holds.TEXT, "string")
        ):
            return implies
        case Holds.FLAG, "boolean" if value:
            return implies
    return None


def _types(names: Iterable[str]) -> Types:
    types = ALL_TYPES.intersection(names)
    if "number" in types:
        return types | {"integer"}
    return types


def json_type(value: object) -> str:
    """The name of a value's JSON type. An integer is a "number"."""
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


def choices(keywords: Keywords) -> list[Any]:
    """The values that `const` or `enum` lists."""
    if "const" in keywords:
        return [keywords["const"]]
    return list_at(keywords, "enum")


def declares(keywords: Keywords, key: str) -> bool:
    return key in _mapping_at(keywords, "properties")


def properties(keywords: Keywords) -> Mapping[str, Any]:
    return _mapping_at(keywords, "properties")


def member_schemas(keywords: Keywords, key: str) -> list[Any]:
    """The subschemas of which one describes the member with this key."""
    if declares(keywords, key):
        return [keywords["properties"][key]]
    # A client's patterns are not run, since one can take for ever. So any of them may be the one.
    patterned = islice(_mapping_at(keywords, "patternProperties").values(), _MAX_PATTERNS)
    return [keywords.get("additionalProperties"), *patterned]


def leading_items(keywords: Keywords) -> list[Any]:
    """The subschemas of the items that have one of their own."""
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
    """The keyword's value if that is a list, and otherwise an empty one."""
    if isinstance(value := keywords.get(keyword), list):
        return value
    return []


def _mapping_at(keywords: Keywords, keyword: str) -> Mapping[str, Any]:
    if isinstance(value := keywords.get(keyword), Mapping):
        return value
    return {}
