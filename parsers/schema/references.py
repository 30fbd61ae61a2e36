"""Follows `$ref` within one JSON Schema, by pointer, `$anchor` or `$id`. Nothing is ever fetched.

`referencing` does the work, but it trusts a schema to be well formed and of one draft, and a client's is
neither. So it gets a specification of ours, which takes the keywords of all drafts and passes over whatever
is malformed.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from referencing import Anchor, Registry, Specification
from referencing.exceptions import NoSuchResource, Unresolvable
from referencing.jsonschema import DRAFT202012

from parsers.schema.keywords import HOLD_NAMED_SCHEMAS, HOLD_SCHEMAS

# A resolver of `referencing`, which doesn't export the class. None stands for that of the root.
Scope: TypeAlias = Any

# Anchors and ids are looked for in this many subschemas. A pointer reaches any.
MAX_INDEXED = 10_000
_MAX_URI_LENGTH = 2048
# Each relative `$id` is joined to the one around it, and the result is kept. A longer one is ignored.
_MAX_BASE_URI_LENGTH = 256
# To join and register an id takes as long as to visit this many subschemas.
_COST_OF_AN_ID = 10
_NO_BASE = None, None, 0
# The keywords that are followed.
REFERENCES = ("$ref", "$dynamicRef")


class References:
    """The references of one schema. It is indexed when the first one is followed, or else by `walk`."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._left_to_index = MAX_INDEXED
        self._crawled_root: Scope = None
        # By `id`: each subschema within a `$id`, its own `$id` if that counts, and its base URI's length.
        self._bases: dict[int, tuple[Any, str | None, int]] = {}
        self._entered: dict[int, Scope] = {}
        self._followed: dict[tuple[int, str], tuple[Any, Scope]] = {}

    def follow(self, subschema: Mapping[str, Any], keyword: str, scope: Scope) -> tuple[Any, Scope]:
        """The schema that this keyword refers to, and its scope. The schema is None where there is none."""
        key = (id(subschema), keyword)
        if key not in self._followed:
            self._followed[key] = self._look_up(subschema[keyword], scope)
        return self._followed[key]

    def enter(self, subschema: Any, scope: Scope) -> Scope:
        """The scope within a subschema. With an `$id` it is the base of the references in it."""
        if not isinstance(subschema, Mapping) or "$id" not in subschema:
            return scope
        if id(subschema) not in self._entered:
            outer = scope or self._root_scope()
            if self._id_of(subschema) is None:
                return scope
            self._entered[id(subschema)] = outer.in_subresource(DRAFT202012.create_resource(subschema))
        return self._entered[id(subschema)]

    def walk(self) -> Iterator[Mapping[str, Any]]:
        """Yield each subschema once. All references are followed on the way, so they cost nothing later."""
        waiting: list[tuple[Any, Scope]] = [(self._root, None)]
        seen: set[int] = set()
        while waiting:
            schema, scope = waiting.pop()
            if not isinstance(schema, Mapping) or id(schema) in seen:
                continue
            seen.add(id(schema))
            yield schema
            waiting += [self.follow(schema, keyword, scope) for keyword in REFERENCES if keyword in schema]
            waiting += [(child, self.enter(child, scope)) for child in _children(schema) if child]

    def _look_up(self, reference: Any, scope: Scope) -> tuple[Any, Scope]:
        if not _is_uri(reference):
            return None, None
        try:
            found = (scope or self._root_scope()).lookup(reference)
        # The last two come from a pointer that leads into a number, or names a member of a list.
        except (Unresolvable, NoSuchResource, TypeError, ValueError):
            return None, None
        return found.contents, found.resolver

    def _root_scope(self) -> Scope:
        # Python 3.11's `cached_property` has one lock for all instances: a thread would hold up the loop.
        if self._crawled_root is None:
            self._crawled_root = self._crawl()
        return self._crawled_root

    def _crawl(self) -> Scope:
        # mypy does not see the constructors of the classes of `referencing`.
        specification: Specification[Any] = Specification(  # type: ignore[call-arg]
            name="any draft",
            id_of=self._id_of,
            subresources_of=self._subschemas,
            anchors_in=_anchors,
            maybe_in_subresource=DRAFT202012.maybe_in_subresource,
        )
        self._note_base(self._root, 0)
        root = specification.create_resource(self._root)
        # A registry that is given no way to retrieve holds only what is put into it.
        return Registry[Any]().with_resource("", root).crawl().resolver().in_subresource(root)

    def _subschemas(self, schema: Any) -> Iterator[Mapping[str, Any]]:
        _, _, base = self._bases.get(id(schema), _NO_BASE)
        for child in _children(schema):
            if self._left_to_index <= 0:
                return
            self._left_to_index -= 1
            if not isinstance(child, Mapping):
                continue
            self._note_base(child, base)
            if "$schema" in child:
                # `referencing` would read it by that draft's own specification.
                child = {keyword: value for keyword, value in child.items() if keyword != "$schema"}
                self._note_base(child, base)
            yield child

    def _note_base(self, schema: Any, outer_length: int) -> None:
        uri: Any = schema.get("$id") if isinstance(schema, Mapping) else None
        if _is_uri(uri) and not uri.startswith("#"):
            length = len(uri) if urlsplit(uri).netloc else outer_length + len(uri)
            if length <= _MAX_BASE_URI_LENGTH:
                self._left_to_index -= _COST_OF_AN_ID
                self._bases[id(schema)] = schema, uri, length
                return
        if outer_length:
            self._bases[id(schema)] = schema, None, outer_length

    def _id_of(self, schema: Any) -> str | None:
        return self._bases.get(id(schema), _NO_BASE)[1]


def _children(schema: Mapping[str, Any]) -> Iterator[Any]:
    for keyword in sorted(HOLD_NAMED_SCHEMAS & schema.keys()):
        if isinstance(schema[keyword], Mapping):
            yield from schema[keyword].values()
    for keyword in sorted(HOLD_SCHEMAS & schema.keys()):
        if isinstance(schema[keyword], list):
            yield from schema[keyword]
        else:
            yield schema[keyword]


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
    if not isinstance(value, str) or len(value) > _MAX_URI_LENGTH:
        return False
    try:
        urlsplit(value)
    except ValueError:
        return False
    return True
