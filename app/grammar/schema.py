"""A JSON Schema as a graph of subschemas, with its references worked out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

from app.grammar.keywords import DYNAMIC, fingerprint, read_keywords
from app.grammar.rules import Rules, TooLarge, Unenforceable
from parsers.schema import References, Scope

MAX_BRANCHES = 1024

# No grammar enforces these. They may declare keys, so an object under one of them takes any key.
CONDITIONS = ("not", "if", "dependentRequired", "dependentSchemas", *DYNAMIC)
_RELAXED = (*CONDITIONS, "contains", "unevaluatedProperties", "unevaluatedItems")
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", *_RELAXED}

# Subschemas that a value must all fit.
Branch: TypeAlias = tuple["Node", ...]


@dataclass(eq=False, repr=False)
class Node:
    document: "Document"
    keywords: dict[str, Any]
    path: str
    source: Any
    scope: Scope

    def child(self, keyword: str, step: str | int | None = None) -> "Node":
        schema, path = self.keywords[keyword], f"{self.path}/{keyword}"
        if step is not None:
            schema, path = schema[step], f"{path}/{step}"
        return self.document.node(schema, path, self.document.references.enter(schema, self.scope))

    def children(self, keyword: str) -> list["Node"]:
        return [self.child(keyword, at) for at in range(len(self.keywords.get(keyword, ())))]

    def given(self, keyword: str) -> list["Node"]:
        """The keyword's subschema, if there is one."""
        return [self.child(keyword)] if keyword in self.keywords else []

    def target(self) -> "Node":
        """Schemas with a nested `$id` often mean their pointers to start from the root all the same."""
        reference = self.keywords["$ref"]
        for holder, scope in ((self.source, self.scope), (self.keywords, None)):
            schema, its_scope = self.document.references.follow(holder, "$ref", scope)
            if schema is not None:
                return self.document.node(schema, reference, its_scope)
        cause = "points to nothing" if reference.startswith("#") else "is remote, and none is ever fetched"
        raise Unenforceable(f"the $ref {reference[:200]!r} at {self.path} {cause}")


class Document:
    """One schema. Its subschemas are checked as they are reached."""

    def __init__(self, schema: Any, rules: Rules) -> None:
        self.rules = rules
        self.relaxed: set[str] = set()
        # Whether the grammar may admit a value that doesn't fit, as it does once a keyword is relaxed.
        self.needs_validation = False
        # For each `oneOf` that has been reached, the branches of each of its options.
        self.exclusive: list[tuple[Node, list[list[Branch]]]] = []
        self._nodes: dict[int, Node] = {}
        self._sources: list[Any] = []
        self._alike: dict[object, Node] = {}
        self._branches: dict[Node, list[Branch] | None] = {}
        # What `shapes.py` has worked out for each branch.
        self.shapes: dict[Branch, Any] = {}
        self.references = References(schema)
        self.root = self.node(schema, "#", None)

    def relax(self, *keywords: str) -> None:
        self.relaxed.update(keywords)
        self.needs_validation = bool(self.relaxed) or self.needs_validation

    def node(self, schema: Any, path: str, scope: Scope) -> Node:
        if id(schema) not in self._nodes:
            # Nodes are found by the identity of their source, which must therefore live as long as they do.
            self._sources.append(schema)
            self._nodes[id(schema)] = self._new_node(schema, path, scope)
        return self._nodes[id(schema)]

    def _new_node(self, schema: Any, path: str, scope: Scope) -> Node:
        """Large schemas repeat themselves. Subschemas that say the same get one node, and so one rule."""
        key = fingerprint(schema), id(scope)
        if key not in self._alike:
            keywords = read_keywords(schema, path)
            self.rules.spend(
                1 + sum(len(keywords.get(name, ())) for name in ("enum", "properties", "required"))
            )
            self._alike[key] = Node(self, keywords, path, schema, scope)
        return self._alike[key]

    def branches(self, nodes: Iterable[Node]) -> list[Branch]:
        """The ways in which a value can fit all of these subschemas."""
        return self._meet(map(self._branches_of, nodes))

    def _branches_of(self, node: Node) -> list[Branch]:
        if _COMBINING.isdisjoint(node.keywords):
            return [(node,)]
        if node not in self._branches:
            self._branches[node] = None
            self._branches[node] = self._meet(self._factors(node))
        branches = self._branches[node]
        if branches is None:
            raise Unenforceable(f"the subschema at {node.path} is defined as itself")
        return branches

    def _factors(self, node: Node) -> Iterator[list[Branch]]:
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

    def _meet(self, factors: Iterable[list[Branch]]) -> list[Branch]:
        branches: list[Branch] = [()]
        for factor in factors:
            if len(branches) * len(factor) > MAX_BRANCHES:
                raise TooLarge(f"one value has more than {MAX_BRANCHES} alternatives")
            branches = [tuple(dict.fromkeys(left + right)) for left, right in product(branches, factor)]
            self.rules.spend(sum(map(len, branches)) // 4)
        return branches
