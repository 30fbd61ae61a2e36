"""A schema split by JSON type: each type that a value may have, with the subschemas that it must then fit."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import permutations
from operator import and_
from typing import Any

from app.grammar.rules import MAX_REPEATS, UNBOUNDED
from app.grammar.schema_graph import CONDITIONS, Branch, Document, Node
from app.grammar.schema_validation import own_keywords, pattern_matcher, validator_for
from parsers.schema import ALL_TYPES, json_type
from parsers.schema.keywords import ANY_TYPE, KEYWORDS, TypeConstraint, Types

# In the order in which a rule has its options.
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_KEYWORDS_OF = {name: {key for key in KEYWORDS if KEYWORDS[key].implies == name} for name in _TYPES}
_KEYWORDS_OF["integer"] = _KEYWORDS_OF["number"]
_NUMBERS = {"number", "integer"}
# To show that the options of a `oneOf` exclude each other, at most this many pairs are compared.
_MAX_PAIRS = 2000


@dataclass(frozen=True)
class TypedSchema:
    """The values of one JSON type that fit all of these subschemas."""

    type: str
    nodes: Branch

    def all(self, keyword: str) -> list[Any]:
        """The keyword's value in each subschema that has it."""
        return [node.keywords[keyword] for node in self.nodes if keyword in node.keywords]

    def relax(self, *keywords: str) -> None:
        """Record that the grammar doesn't enforce these keywords, where the subschemas have them."""
        for node in self.nodes:
            node.document.relax(*(keyword for keyword in keywords if keyword in node.keywords))

    def without(self, *keywords: str) -> "TypedSchema":
        kept = ({key: value for key, value in n.keywords.items() if key not in keywords} for n in self.nodes)
        return TypedSchema(
            self.type, tuple(replace(n, keywords=k) for n, k in zip(self.nodes, kept, strict=True))
        )

    def limits(self, noun: str) -> tuple[int, int | None]:
        """The range that `minItems` and `maxItems` allow, say. A maximum that costs too much is relaxed."""
        min_count = int(max(self.all(f"min{noun}"), default=0))
        max_count = int(min(self.all(f"max{noun}"), default=UNBOUNDED))
        if max_count <= MAX_REPEATS:
            return min_count, max_count
        if max_count < UNBOUNDED:
            self.relax(f"max{noun}")
        return min_count, None

    @cached_property
    def choices(self) -> list[Any] | None:
        """The values that are allowed, where the schema lists them."""
        lists = self.all("enum") + [[value] for value in self.all("const")]
        if not lists:
            return None
        values = [value for value in lists[0] if self._has_type(value)]
        if values and (len(lists) > 1 or any(_has_keywords(node, self.type) for node in self.nodes)):
            if self.type in ("object", "array"):
                self.nodes[0].document.needs_validation = True
            return [value for value in values if self.admits(value)]
        return values

    def admits(self, value: Any) -> bool:
        """Whether a value meets the keywords that need no other subschema."""
        return self._has_type(value) and self._validator.is_valid(value)

    def _has_type(self, value: Any) -> bool:
        if self.type == "integer":
            return type(value) is int or (isinstance(value, float) and value.is_integer())
        return json_type(value) == self.type

    @cached_property
    def _validator(self) -> Any:
        return validator_for({"allOf": [True, *map(own_keywords, self.nodes)]})

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(key for keys in self.all("required") for key in keys)

    @cached_property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for keys in self.all("properties") for key in keys) | self.required)

    @cached_property
    def key_patterns(self) -> list[str]:
        return list(dict.fromkeys(key for keys in self.all("patternProperties") for key in keys))

    @cached_property
    def is_open(self) -> bool:
        """Whether keys are written that no name or pattern declares. The schema has to ask for them."""
        extra = self.all("additionalProperties")
        if False in extra:
            return False
        if extra or any(map(self.all, CONDITIONS)) or self.limits("Properties")[0] > len(self.keys):
            return True
        if unevaluated := self.all("unevaluatedProperties"):
            return False not in unevaluated
        return not self.keys and not self.key_patterns

    def member(self, key: str) -> list[Node]:
        """The subschemas that the member with this key must fit."""
        return self.member_under([each for each in self.key_patterns if pattern_matcher(each)(key)], key)

    def member_under(self, patterns: list[str], key: str | None = None) -> list[Node]:
        """The subschemas of a member whose key matches these patterns. None is a key that is not declared."""
        found = []
        for node in self.nodes:
            patterned = node.keywords.get("patternProperties", ())
            own = [node.child("patternProperties", each) for each in patterns if each in patterned]
            if key in node.keywords.get("properties", ()):
                own.append(node.child("properties", key))
            found += own or node.given("additionalProperties")
        return found

    @property
    def leading_items(self) -> int:
        return max(map(len, self.all("prefixItems")), default=0)

    def item(self, index: int) -> list[Node]:
        """The subschemas that the item at this index must fit."""
        found = []
        for node in self.nodes:
            if index < len(node.keywords.get("prefixItems", ())):
                found.append(node.child("prefixItems", index))
            else:
                found += node.given("items")
        return found


def by_type(document: Document, nodes: Iterable[Node]) -> list[TypedSchema]:
    """Split what fits all of these subschemas into one `TypedSchema` for each alternative and type."""
    branches = document.branches(nodes)
    return list(dict.fromkeys(typed for branch in branches for typed in _written(document, branch)))


def _written(document: Document, branch: Branch) -> list[TypedSchema]:
    """A branch split by the types that the grammar writes: those that it states or implies."""
    if branch not in document.by_type:
        document.by_type[branch] = list(_split(branch, _type_constraint(branch).types))
    return document.by_type[branch]


def _fitting(branch: Branch) -> list[TypedSchema]:
    """A branch split by all the types that a validator would pass, implied or not."""
    constraint = _type_constraint(branch)
    return list(_split(branch, ALL_TYPES if constraint.implied else constraint.types))


def _type_constraint(branch: Branch) -> TypeConstraint:
    return reduce(and_, (node.type_constraint for node in branch), ANY_TYPE)


def _split(branch: Branch, types: Types) -> Iterator[TypedSchema]:
    for name in _TYPES:
        if name in types and not (name == "integer" and "number" in types):
            typed = TypedSchema(name, tuple(node for node in branch if _concerns(node, name)))
            if typed.choices != []:
                yield typed


def _concerns(node: Node, name: str) -> bool:
    """Whether a subschema constrains the values of this type."""
    has_conditions = name == "object" and not node.keywords.keys().isdisjoint(CONDITIONS)
    return has_conditions or _lists_values(node) or _has_keywords(node, name)


def _lists_values(node: Node) -> bool:
    return "const" in node.keywords or "enum" in node.keywords


def _has_keywords(node: Node, name: str) -> bool:
    return not _KEYWORDS_OF[name].isdisjoint(node.keywords)


def relax_overlaps(document: Document) -> None:
    """Relax `oneOf` if a value may fit two options of one, since a grammar can only treat it as `anyOf`."""
    while document.exclusive and "oneOf" not in document.relaxed:
        node, options = document.exclusive.pop()
        if not _are_exclusive(document, [[(node, *branch) for branch in option] for option in options]):
            document.relax("oneOf")


def _are_exclusive(document: Document, options: list[list[Branch]]) -> bool:
    """Whether it is certain that no value written for one option fits another."""
    written = [[typed for branch in option for typed in _written(document, branch)] for option in options]
    fitting = [[typed for branch in option for typed in _fitting(branch)] for option in options]
    if all(typed.choices is not None for option in fitting for typed in option):
        values = [value for option in written for typed in option for value in typed.choices or ()]
        if all(isinstance(value, str | int) for value in values):
            return len(set(values)) == len(values)
    if sum(map(len, written)) * len(options) > _MAX_PAIRS:
        return False
    places = permutations(range(len(options)), 2)
    pairs = ((mine, theirs) for i, j in places for mine in written[i] for theirs in fitting[j])
    return all(_never_fits(document, mine, theirs, depth=2) for mine, theirs in pairs)


def _never_fits(document: Document, written: TypedSchema, other: TypedSchema, depth: int) -> bool:
    """Whether it is certain that no value that the grammar writes for one schema fits the other."""
    if written.type != other.type and not {written.type, other.type} <= _NUMBERS:
        return True
    if written.choices is not None:
        return not any(map(other.admits, written.choices))
    if written.type != "object" or not depth:
        return False
    if not written.is_open and not written.key_patterns and other.required.keys() - written.keys:
        return True
    return any(
        all(
            _never_fits(document, mine, theirs, depth - 1)
            for mine in by_type(document, written.member(key))
            for branch in document.branches(other.member(key))
            for theirs in _fitting(branch)
        )
        for key in written.keys
        if (key in written.required or key in other.required) and written.member(key) != other.member(key)
    )
