"""A JSON Schema as a graph of subschemas, with its references resolved and its keywords checked."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Annotated, Any, TypeAlias, TypedDict

import msgspec

from app.grammar.rules import Rules, TooLarge, Unenforceable
from parsers.schema import References, Scope
from parsers.schema.keywords import KEYWORDS, Holds, TypeConstraint, keywords_holding, stated_types

# These only hold what references lead to, or are put in the terms of 2020-12.
_NOT_READ = {"$defs", "definitions", "additionalItems", "dependencies"}
# The keywords that hold one subschema, a list of them, and a map of them.
SINGLE = keywords_holding(Holds.SCHEMA) - _NOT_READ
LISTS = keywords_holding(Holds.SCHEMA_LIST)
MAPS = keywords_holding(Holds.SCHEMA_MAP) - _NOT_READ
DYNAMIC = ("$dynamicRef", "$recursiveRef")

_Schema = dict[str, Any] | bool
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_VALID_BY_KIND: dict[Holds, Any] = {
    Holds.SCHEMA: _Schema,
    Holds.SCHEMA_LIST: Annotated[list[_Schema], msgspec.Meta(min_length=1)],
    Holds.SCHEMA_MAP: dict[str, _Schema],
    Holds.REFERENCE: str,
    Holds.TEXT: str,
    Holds.NUMBER: float,
    Holds.COUNT: Annotated[float, msgspec.Meta(ge=0, multiple_of=1)],
    Holds.FLAG: bool,
    Holds.KEY_LIST: list[str],
    Holds.KEY_MAP: dict[str, list[str]],
}
# The keywords that constrain a value, each with what it may hold.
_VALID_BY_KEYWORD: dict[str, Any] = {
    **{name: _VALID_BY_KIND[keyword.holds] for name, keyword in KEYWORDS.items() if name not in _NOT_READ},
    "type": list[str],
    "const": Any,
    "enum": list[Any],
    "prefixItems": list[_Schema],
    "multipleOf": Annotated[float, msgspec.Meta(gt=0)],
}
_Keywords = TypedDict("_Keywords", _VALID_BY_KEYWORD, total=False)  # type: ignore[misc]
_NESTING = {*SINGLE, *LISTS, *MAPS, "dependencies"}
# Beside one of these, what is left unevaluated depends on other subschemas.
_IN_PLACE = {"$ref", *DYNAMIC, "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "contains"}

MAX_BRANCHES = 1024

# No grammar enforces these. They may declare keys, so an object under one of them takes any key.
CONDITIONS = ("not", "if", "dependentRequired", "dependentSchemas", *DYNAMIC)
_RELAXED = (*CONDITIONS, "contains", "unevaluatedProperties", "unevaluatedItems")
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", *_RELAXED}

# One alternative of a schema: subschemas that a value must all fit.
Branch: TypeAlias = tuple["Node", ...]


@dataclass(eq=False, repr=False)
class Node:
    """One subschema. `keywords` are those that constrain a value, and `source` is what the client wrote."""

    document: "Document"
    keywords: dict[str, Any]
    path: str
    source: Any
    scope: Scope

    @cached_property
    def type_constraint(self) -> TypeConstraint:
        return TypeConstraint.of(self.keywords)

    def child(self, keyword: str, step: str | int | None = None) -> "Node":
        schema, path = self.keywords[keyword], f"{self.path}/{keyword}"
        if step is not None:
            schema, path = schema[step], f"{path}/{step}"
        return self.document.node(schema, path, self.document.references.enter(schema, self.scope))

    def children(self, keyword: str) -> list["Node"]:
        return [self.child(keyword, at) for at in range(len(self.keywords.get(keyword, ())))]

    def given(self, keyword: str) -> list["Node"]:
        """A list with the keyword's subschema, or an empty one."""
        return [self.child(keyword)] if keyword in self.keywords else []

    def target(self) -> "Node":
        """The subschema to which `$ref` leads.

        Schemas with a nested `$id` often mean their pointers to start from the root, so that is tried too.
        """
        reference = self.keywords["$ref"]
        for holder, scope in ((self.source, self.scope), (self.keywords, None)):
            schema, its_scope = self.document.references.follow(holder, "$ref", scope)
            if schema is not None:
                return self.document.node(schema, reference, its_scope)
        cause = "points to nothing" if reference.startswith("#") else "is remote, and none is ever fetched"
        raise Unenforceable(f"the $ref {reference[:200]!r} at {self.path} {cause}")


class Document:
    """One schema, and what its grammar has had to relax. Its subschemas are checked as they are reached."""

    def __init__(self, schema: Any, rules: Rules) -> None:
        self.rules = rules
        self.relaxed: set[str] = set()
        # Whether the grammar may admit a value that doesn't fit, as it does once a keyword is relaxed.
        self.needs_validation = False
        # For each `oneOf` that has been reached, the branches of each of its options.
        self.exclusive: list[tuple[Node, list[list[Branch]]]] = []
        self._nodes: dict[int, Node] = {}
        self._sources: list[Any] = []
        self._by_equality_key: dict[object, Node] = {}
        self._branches: dict[Node, list[Branch] | None] = {}
        # The cache of `typed_schemas.by_type`.
        self.by_type: dict[Branch, Any] = {}
        self.references = References(schema)
        self.root = self.node(schema, "#", None)

    def relax(self, *keywords: str) -> None:
        """Record that the grammar doesn't enforce these keywords."""
        self.relaxed.update(keywords)
        self.needs_validation = bool(self.relaxed) or self.needs_validation

    def node(self, schema: Any, path: str, scope: Scope) -> Node:
        if id(schema) not in self._nodes:
            # Nodes are found by the identity of their source, which must therefore live as long as they do.
            self._sources.append(schema)
            self._nodes[id(schema)] = self._new_node(schema, path, scope)
        return self._nodes[id(schema)]

    def _new_node(self, schema: Any, path: str, scope: Scope) -> Node:
        """Make a node, or share that of a subschema that says the same. Large schemas repeat themselves."""
        key = _equality_key(schema), id(scope)
        if key not in self._by_equality_key:
            keywords = _read_keywords(schema, path)
            self.rules.spend(
                1 + sum(len(keywords.get(name, ())) for name in ("enum", "properties", "required"))
            )
            self._by_equality_key[key] = Node(self, keywords, path, schema, scope)
        return self._by_equality_key[key]

    def branches(self, nodes: Iterable[Node]) -> list[Branch]:
        """The ways in which a value can fit all of these subschemas."""
        return self._intersect(map(self._branches_of, nodes))

    def _branches_of(self, node: Node) -> list[Branch]:
        if _COMBINING.isdisjoint(node.keywords):
            return [(node,)]
        if node not in self._branches:
            self._branches[node] = None
            self._branches[node] = self._intersect(self._factors(node))
        branches = self._branches[node]
        if branches is None:
            raise Unenforceable(f"the subschema at {node.path} is defined as itself")
        return branches

    def _factors(self, node: Node) -> Iterator[list[Branch]]:
        """Yield the lists of alternatives that a node brings in. A value must fit one of each list."""
        for keyword in node.keywords.keys() & _RELAXED:
            # The report has the client's own word.
            self.relax(keyword if keyword in node.source else "dependencies")
        yield [(node,)]
        if "$ref" in node.keywords:
            yield self._branches_of(node.target())
        yield from map(self._branches_of, node.children("allOf"))
        for keyword in ("anyOf", "oneOf"):
            if options := [self._branches_of(child) for child in node.children(keyword)]:
                if keyword == "oneOf":
                    self.exclusive.append((node, options))
                yield [branch for option in options for branch in option]

    def _intersect(self, factors: Iterable[list[Branch]]) -> list[Branch]:
        """Multiply lists of alternatives out into one."""
        branches: list[Branch] = [()]
        for factor in factors:
            if len(branches) * len(factor) > MAX_BRANCHES:
                raise TooLarge(f"one value has more than {MAX_BRANCHES} alternatives")
            branches = [tuple(dict.fromkeys(left + right)) for left, right in product(branches, factor)]
            self.rules.spend(sum(map(len, branches)) // 4)
        return branches


def _equality_key(schema: Any) -> object:
    """A key that subschemas share if they differ only in annotations, and hold no other subschemas."""
    if not isinstance(schema, dict) or not _NESTING.isdisjoint(schema):
        return id(schema)
    return repr([item for item in schema.items() if item[0] in _VALID_BY_KEYWORD or item[0] == "nullable"])


def _read_keywords(schema: Any, path: str) -> dict[str, Any]:
    """Check a subschema, and give the keywords that constrain a value. `type` is always a list."""
    if schema is True:
        return {}
    if schema is False:
        return {"enum": []}
    if not isinstance(schema, dict):
        raise Unenforceable(f"the schema at {path} is not an object")
    # Some libraries write null for every keyword that is not set.
    given = {key: value for key, value in schema.items() if value is not None or key == "const"}
    _modernise(given)
    keywords = {key: value for key, value in given.items() if key in _VALID_BY_KEYWORD}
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
    """The types for a name, as the parser reads it: "number" includes "integer", and "int" is one."""
    types = stated_types({"type": name})
    if types is None:
        raise Unenforceable(f"the schema at {path} has the type {name[:40]!r}, which is not a JSON type")
    return types


def _modernise(schema: dict[str, Any]) -> None:
    """Put the keywords of OpenAPI and of older drafts in the terms of 2020-12, in place."""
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
    """Drop keywords that say nothing, and replace `unevaluated*` where a plain keyword means the same."""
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
