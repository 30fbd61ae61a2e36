"""Reads a JSON Schema as the shapes that a value may take, with its references and unions worked out."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Annotated, Any, TypedDict

import msgspec
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from app.generation.constraints.rules import Rules, Unenforceable
from app.generation.constraints.shapes import TYPES, Node, Shape, shapes_of

MOST_BRANCHES = 1024

_Count = Annotated[float, msgspec.Meta(ge=0, multiple_of=1)]
_Schema = dict[str, Any] | bool
_Schemas = Annotated[list[_Schema], msgspec.Meta(min_length=1)]
_Keywords = TypedDict(
    "_Keywords",
    {
        "$ref": str,
        "type": str | list[str],
        "enum": list[Any],
        "allOf": _Schemas,
        "anyOf": _Schemas,
        "oneOf": _Schemas,
        "properties": dict[str, _Schema],
        "patternProperties": dict[str, _Schema],
        "additionalProperties": _Schema,
        "unevaluatedProperties": _Schema,
        "propertyNames": _Schema,
        "required": list[str],
        "minProperties": _Count,
        "maxProperties": _Count,
        "items": _Schema | list[_Schema],
        "prefixItems": list[_Schema],
        "additionalItems": _Schema,
        "unevaluatedItems": _Schema,
        "minItems": _Count,
        "maxItems": _Count,
        "uniqueItems": bool,
        "pattern": str,
        "format": str,
        "minLength": _Count,
        "maxLength": _Count,
        "minimum": float,
        "maximum": float,
        "exclusiveMinimum": float | bool,
        "exclusiveMaximum": float | bool,
        "multipleOf": Annotated[float, msgspec.Meta(gt=0)],
    },
    total=False,
)
_UNENFORCEABLE = ("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas")
_UNENFORCEABLE_REFERENCES = ("$dynamicRef", "$recursiveRef")

_Branch = tuple[Node, ...]


class Document:
    """One schema. Its subschemas are checked as they are reached."""

    def __init__(self, schema: Any, rules: Rules) -> None:
        self._rules = rules
        self._nodes: dict[int, Node] = {}
        self._branches: dict[Node, list[_Branch] | None] = {}
        # Each has the branches of every option of one `oneOf`.
        self.exclusive: list[tuple[Node, list[list[_Branch]]]] = []
        self.root = self.node(schema, "#")
        # The registry is empty and can't retrieve, so no reference leads out of the schema.
        self._resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(schema))

    def node(self, schema: Any, path: str) -> Node:
        if id(schema) not in self._nodes:
            keywords = _checked(schema, path)
            listed = (keywords.get(name, ()) for name in ("enum", "properties", "required"))
            self._rules.spend(symbols=1 + sum(map(len, listed)))
            self._nodes[id(schema)] = Node(keywords, path, schema, self.node)
        return self._nodes[id(schema)]

    def shapes(self, nodes: Iterable[Node], any_type: bool = False) -> list[Shape]:
        """The shapes of a value that fits all of these subschemas."""
        branches = self._meet(map(self._branches_of, nodes))
        return [shape for branch in branches for shape in shapes_of(branch, any_type)]

    def _branches_of(self, node: Node) -> list[_Branch]:
        if node not in self._branches:
            self._branches[node] = None
            self._branches[node] = self._meet(self._factors(node))
        if (branches := self._branches[node]) is None:
            raise Unenforceable(f"the subschema at {node.path} is defined as itself")
        return branches

    def _factors(self, node: Node) -> Iterator[list[_Branch]]:
        yield [(node,)]
        if "$ref" in node.keywords:
            yield self._branches_of(self._target(node))
        yield from map(self._branches_of, node.children("allOf"))
        for keyword in ("anyOf", "oneOf"):
            if options := [self._branches_of(child) for child in node.children(keyword)]:
                self.exclusive += [(node, options)] if keyword == "oneOf" else []
                yield [branch for option in options for branch in option]

    def _meet(self, factors: Iterable[list[_Branch]]) -> list[_Branch]:
        branches: list[_Branch] = [()]
        for factor in factors:
            if len(branches) * len(factor) > MOST_BRANCHES:
                raise Unenforceable(f"one value has more than {MOST_BRANCHES} alternatives")
            branches = [tuple(dict.fromkeys(left + right)) for left, right in product(branches, factor)]
            self._rules.spend(symbols=sum(map(len, branches)) // 4)
        return branches

    def _target(self, node: Node) -> Node:
        reference = node.keywords["$ref"]
        try:
            return self.node(self._resolver.lookup(reference).contents, reference)
        # `referencing` trusts the schema to be well formed, and fails in many ways when it is not.
        except (Unresolvable, AttributeError, TypeError, ValueError):
            cause = (
                "points to nothing" if reference.startswith("#") else "is remote, and none is ever fetched"
            )
            raise Unenforceable(f"the $ref {reference[:200]!r} at {node.path} {cause}") from None


def _checked(schema: Any, path: str) -> dict[str, Any]:
    if isinstance(schema, bool):
        return {} if schema else {"enum": []}
    if not isinstance(schema, dict):
        raise Unenforceable(f"the schema at {path} is not an object")
    # Some libraries write null for every keyword that is not set.
    keywords = {key: value for key, value in schema.items() if value is not None or key == "const"}
    try:
        msgspec.convert(keywords, _Keywords)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Unenforceable(f"the schema at {path} is not valid JSON Schema: {error}") from None
    types = keywords.get("type", [])
    for name in [types] if isinstance(types, str) else types:
        if name not in TYPES:
            raise Unenforceable(f"the schema at {path} has the type {name[:40]!r}, which is not a JSON type")
    if keywords.get("not") in ({}, True):
        return {"enum": []}
    for keyword in (*_UNENFORCEABLE, *_UNENFORCEABLE_REFERENCES):
        if keyword in keywords:
            raise Unenforceable(f"a grammar can't enforce the keyword {keyword!r} at {path}")
    return keywords
