"""A schema split by JSON type: each type that a value may have, with the subschemas that it must then fit."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import permutations
from operator import and_
from typing import Any

from app.grammar.rules import ENDLESS, MAX_REPEATS
from app.grammar.schema_graph import CONDITIONS, Branch, Document, Node
from app.grammar.schema_validation import own_keywords, pattern_matcher, validator_for
from parsers.schema import ALL_TYPES
from parsers.schema.keywords import ANY_TYPE, KEYWORDS, TypeConstraint, Types

# In the order in which a rule has its options.
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_KEYWORDS_OF = {name: {key for key in KEYWORDS if KEYWORDS[key].implies == name} for name in _TYPES}
_KEYWORDS_OF["integer"] = _KEYWORDS_OF["number"]
_NAMES = {dict: "object", list: "array", str: "string", float: "number", int: "integer", bool: "boolean"}


@dataclass(frozen=True)
class Shape:
    type: str
    nodes: Branch

    def all(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node in self.nodes if keyword in node.keywords]

    def relax(self, *keywords: str) -> None:
        """Reports those of the keywords that the shape has."""
        for node in self.nodes:
            node.document.relax(*(keyword for keyword in keywords if keyword in node.keywords))

    def without(self, *keywords: str) -> "Shape":
        kept = ({key: value for key, value in n.keywords.items() if key not in keywords} for n in self.nodes)
        return Shape(self.type, tuple(replace(n, keywords=k) for n, k in zip(self.nodes, kept, strict=True)))

    def limits(self, noun: str) -> tuple[int, int | None]:
        """What `minItems` and `maxItems` allow, say. A maximum that costs too many states is relaxed."""
        least = int(max(self.all(f"min{noun}"), default=0))
        most = int(min(self.all(f"max{noun}"), default=ENDLESS))
        if most <= MAX_REPEATS:
            return least, most
        if most < ENDLESS:
            self.relax(f"max{noun}")
        return least, None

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
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        found = _NAMES.get(type(value), "null")
        return found == self.type or (found, self.type) == ("integer", "number")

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
        found = []
        for node in self.nodes:
            if index < len(node.keywords.get("prefixItems", ())):
                found.append(node.child("prefixItems", index))
            else:
                found += node.given("items")
        return found


def shapes(document: Document, nodes: Iterable[Node]) -> list[Shape]:
    """The shapes in which a value is written that fits all of these subschemas."""
    branches = document.branches(nodes)
    return list(dict.fromkeys(shape for branch in branches for shape in written_shapes(document, branch)))


def written_shapes(document: Document, branch: Branch) -> list[Shape]:
    if branch not in document.shapes:
        document.shapes[branch] = list(_shapes(branch, _type_constraint(branch).types))
    return document.shapes[branch]


def fitting_shapes(branch: Branch) -> list[Shape]:
    """The shapes of all values that fit, whether or not the schema's author had their type in mind."""
    constraint = _type_constraint(branch)
    return list(_shapes(branch, ALL_TYPES if constraint.implied else constraint.types))


def _type_constraint(branch: Branch) -> TypeConstraint:
    return reduce(and_, (node.type_constraint for node in branch), ANY_TYPE)


def _shapes(branch: Branch, types: Types) -> Iterator[Shape]:
    for name in _TYPES:
        if name in types and not (name == "integer" and "number" in types):
            shape = Shape(name, tuple(node for node in branch if _concerns(node, name)))
            if shape.choices != []:
                yield shape


def _concerns(node: Node, name: str) -> bool:
    has_conditions = name == "object" and not node.keywords.keys().isdisjoint(CONDITIONS)
    return has_conditions or _lists_values(node) or _has_keywords(node, name)


def _lists_values(node: Node) -> bool:
    return "const" in node.keywords or "enum" in node.keywords


def _has_keywords(node: Node, name: str) -> bool:
    return not _KEYWORDS_OF[name].isdisjoint(node.keywords)


_NUMBERS = {"number", "integer"}
_MAX_PAIRS = 2000


def relax_overlaps(document: Document) -> None:
    while document.exclusive and "oneOf" not in document.relaxed:
        node, options = document.exclusive.pop()
        if not _are_exclusive(document, [[(node, *branch) for branch in option] for option in options]):
            document.relax("oneOf")


def _are_exclusive(document: Document, options: list[list[Branch]]) -> bool:
    written = [
        [shape for branch in option for shape in written_shapes(document, branch)] for option in options
    ]
    fitting = [[shape for branch in option for shape in fitting_shapes(branch)] for option in options]
    if all(shape.choices is not None for option in fitting for shape in option):
        values = [value for option in written for shape in option for value in shape.choices or ()]
        if all(isinstance(value, str | int) for value in values):
            return len(set(values)) == len(values)
    if sum(map(len, written)) * len(options) > _MAX_PAIRS:
        return False
    places = permutations(range(len(options)), 2)
    pairs = ((mine, theirs) for i, j in places for mine in written[i] for theirs in fitting[j])
    return all(_never_fits(document, mine, theirs, depth=2) for mine, theirs in pairs)


def _never_fits(document: Document, written: Shape, other: Shape, depth: int) -> bool:
    """Whether no value that the grammar writes for one shape fits the other."""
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
            for mine in shapes(document, written.member(key))
            for branch in document.branches(other.member(key))
            for theirs in fitting_shapes(branch)
        )
        for key in written.keys
        if (key in written.required or key in other.required) and written.member(key) != other.member(key)
    )
