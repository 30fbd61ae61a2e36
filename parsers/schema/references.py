"""Follows `$ref` within one JSON Schema, by pointer, `$anchor` or `$id`. Nothing is ever fetched.

`referencing` does the work, but it trusts a schema to be well formed and of one draft, and a client's is
neither. So it gets a specification of ours, which takes the keywords of all drafts and passes over whatever
has the wrong shape.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from referencing import Anchor, Registry, Specification
from referencing.exceptions import NoSuchResource, Unresolvable
from referencing.jsonschema import DRAFT202012

# A resolver of `referencing`, which doesn't export the class. None stands for that of the root.
Scope: TypeAlias = Any

# Anchors and ids are looked for in this many subschemas. A pointer reaches any.
MOST_INDEXED = 10_000
_LONGEST_URI = 2048
HOLD_SCHEMAS = frozenset(
    {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "prefixItems", "items", "contains"}
    | {
        "additionalItems",
        "unevaluatedItems",
        "additionalProperties",
        "unevaluatedProperties",
        "propertyNames",
    }
)
HOLD_NAMED_SCHEMAS = frozenset(
    {"$defs", "definitions", "properties", "patternProperties", "dependentSchemas"}
)


class References:
    """The references of one schema. It is indexed when the first one is followed."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._left_to_index = MOST_INDEXED
        self._followed: dict[tuple[int, str], tuple[Any, Scope]] = {}

    def follow(self, subschema: Mapping[str, Any], keyword: str, scope: Scope) -> tuple[Any, Scope]:
        """The schema that this keyword refers to, and its scope. The schema is None where there is none."""
        key = (id(subschema), keyword)
        if key not in self._followed:
            self._followed[key] = self._look_up(subschema[keyword], scope)
        return self._followed[key]

    def enter(self, subschema: Any, scope: Scope) -> Scope:
        """The scope within a subschema. With an `$id` it is the base of the references in it."""
        if _id_of(subschema) is None:
            return scope
        return (scope or self._root_scope).in_subresource(DRAFT202012.create_resource(subschema))

    def _look_up(self, reference: Any, scope: Scope) -> tuple[Any, Scope]:
        if not _is_uri(reference):
            return None, None
        try:
            found = (scope or self._root_scope).lookup(reference)
        # The last two come from a pointer that leads into a number, or names a member of a list.
        except (Unresolvable, NoSuchResource, TypeError, ValueError):
            return None, None
        return found.contents, found.resolver

    @cached_property
    def _root_scope(self) -> Scope:
        # mypy does not see the constructors of the classes of `referencing`.
        specification: Specification[Any] = Specification(  # type: ignore[call-arg]
            name="any draft",
            id_of=_id_of,
            subresources_of=self._subschemas,
            anchors_in=_anchors,
            maybe_in_subresource=DRAFT202012.maybe_in_subresource,
        )
        root = specification.create_resource(self._root)
        # A registry that is given no way to retrieve holds only what is put into it.
        return Registry[Any]().with_resource("", root).crawl().resolver().in_subresource(root)

    def _subschemas(self, schema: Any) -> Iterator[Mapping[str, Any]]:
        for child in islice(_children(schema), self._left_to_index):
            self._left_to_index -= 1
            if not isinstance(child, Mapping):
                continue
            if "$schema" in child:
                # `referencing` would read it by that draft's own specification.
                yield {keyword: value for keyword, value in child.items() if keyword != "$schema"}
            else:
                yield child


def _children(schema: Mapping[str, Any]) -> Iterator[Any]:
    for keyword in sorted(HOLD_NAMED_SCHEMAS & schema.keys()):
        if isinstance(schema[keyword], Mapping):
            yield from schema[keyword].values()
    for keyword in sorted(HOLD_SCHEMAS & schema.keys()):
        if isinstance(schema[keyword], list):
            yield from schema[keyword]
        else:
            yield schema[keyword]


def _id_of(schema: Any) -> str | None:
    if not isinstance(schema, Mapping) or not _is_uri(schema.get("$id")) or schema["$id"].startswith("#"):
        return None
    return schema["$id"]


def _anchors(specification: Specification[Any], schema: Mapping[str, Any]) -> Iterator[Anchor[Any]]:
    names = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
    # Up to draft 7, an anchor is written as an id.
    for uri in (schema.get("$id"), schema.get("id")):
        if isinstance(uri, str) and uri.startswith("#"):
            names.append(uri[1:])
    for name in names:
        if isinstance(name, str):
            yield Anchor(name=name, resource=specification.create_resource(schema))  # type: ignore[call-arg]


def _is_uri(value: Any) -> bool:
    if not isinstance(value, str) or len(value) > _LONGEST_URI:
        return False
    try:
        urlsplit(value)
    except ValueError:
        return False
    return True
