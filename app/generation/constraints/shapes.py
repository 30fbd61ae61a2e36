"""A shape is one JSON type, and all the subschemas that a value of that type must fit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

from app.generation.constraints.automata import State, automaton, matches
from app.generation.constraints.patterns import parse
from app.generation.constraints.rules import Unenforceable

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_KEYWORDS = {
    "object": "properties required additionalProperties patternProperties propertyNames "
    "unevaluatedProperties minProperties maxProperties",
    "array": "items prefixItems additionalItems unevaluatedItems minItems maxItems uniqueItems",
    "string": "pattern format minLength maxLength",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
}
_TYPE_OF = {keyword: name for name, keywords in _KEYWORDS.items() for keyword in keywords.split()}


@dataclass(eq=False)
class Node:
    keywords: dict[str, Any]
    path: str
    # Nodes are found by the identity of their source, which must therefore live as long as they do.
    source: Any
    make: Callable[[Any, str], "Node"] = field(repr=False)

    def child(self, keyword: str, *steps: str | int) -> "Node":
        schema = self.keywords[keyword]
        for step in steps:
            schema = schema[step]
        return self.make(schema, "/".join(map(str, (self.path, keyword, *steps))))

    def children(self, keyword: str) -> list["Node"]:
        return [self.child(keyword, at) for at in range(len(self.keywords.get(keyword, ())))]

    def first(self, *keywords: str) -> list["Node"]:
        return [self.child(keyword) for keyword in keywords if keyword in self.keywords][:1]

    @property
    def lists_values(self) -> bool:
        return "const" in self.keywords or "enum" in self.keywords


@dataclass(frozen=True)
class Shape:
    type: str
    nodes: tuple[Node, ...]

    @property
    def path(self) -> str:
        return self.nodes[-1].path if self.nodes else "#"

    def all(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node in self.nodes if keyword in node.keywords]

    def limits(self, noun: str) -> tuple[int, int | None]:
        """What `minItems` and `maxItems` allow, or another such pair."""
        return int(max(self.all(f"min{noun}"), default=0)), min(
            map(int, self.all(f"max{noun}")), default=None
        )

    def bound(self, name: str) -> tuple[float, bool] | None:
        """The tightest "minimum" or "maximum", and whether it is exclusive."""
        sign, found = 1 if name == "minimum" else -1, []
        for node in self.nodes:
            exclusive = node.keywords.get(f"exclusive{name.title()}", False)
            found += [(node.keywords[name], exclusive is True)] if name in node.keywords else []
            found += [] if isinstance(exclusive, bool) else [(exclusive, True)]
        return max(found, key=lambda bound: (sign * bound[0], bound[1]), default=None)

    @cached_property
    def choices(self) -> list[Any] | None:
        """The values that are allowed, where the schema lists them."""
        lists = self.all("enum") + [[value] for value in self.all("const")]
        if not lists:
            return None
        others = [set(map(repr, values)) for values in lists[1:]]
        return [v for v in lists[0] if self.admits(v) and all(repr(v) in other for other in others)]

    def admits(self, value: Any) -> bool:
        """Whether a listed value meets the other keywords too."""
        if self.type not in (found := type_of(value), "number" if found == "integer" else None):
            return False
        if isinstance(value, str):
            least, most = self.limits("Length")
            fits = least <= len(value) <= (len(value) if most is None else most)
            return fits and all(matches(states, value) for states in self._patterns)
        if isinstance(value, dict | list) and any(_has_keywords(node, self.type) for node in self.nodes):
            raise Unenforceable(f"at {self.path}, a listed {self.type} can't be joined with other keywords")
        return self.type not in ("number", "integer") or self._admits_number(value)

    @cached_property
    def _patterns(self) -> list[tuple[State, ...]]:
        """Python's own matching is no option: with a client's pattern it can hold the GIL for ever."""
        return [automaton(parse(pattern, search=True)) for pattern in self.all("pattern")]

    def _admits_number(self, value: float) -> bool:
        low, high = self.bound("minimum"), self.bound("maximum")
        if (low and (value, False) < low) or (high and (value, high[1]) > (high[0], False)):
            return False
        return not any(exact(value) % exact(step) for step in self.all("multipleOf"))

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(key for keys in self.all("required") for key in keys)

    @cached_property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for keys in self.all("properties") for key in keys) | self.required)

    @property
    def is_open(self) -> bool:
        """Whether undeclared keys are written. Next to declared ones, the schema has to ask for them."""
        extra = self.all("additionalProperties")
        return bool(self.all("patternProperties")) or (False not in extra and bool(extra or not self.keys))

    def member(self, key: str | None) -> list[Node]:
        """The subschemas of a member. None stands for any key that is not declared."""
        found, declared = [], any(key in keys for keys in self.all("properties"))
        for node in self.nodes:
            if key is not None and key in node.keywords.get("properties", ()):
                found.append(node.child("properties", key))
            elif declared:
                found += node.first("additionalProperties")
            else:
                found += node.first("additionalProperties", "unevaluatedProperties")
        return found

    @property
    def leading_items(self) -> int:
        return max((len(node.keywords.get(_leading(node), ())) for node in self.nodes), default=0)

    def item(self, index: int) -> list[Node]:
        found = []
        for node in self.nodes:
            keyword = _leading(node)
            if index < len(node.keywords.get(keyword, ())):
                found.append(node.child(keyword, index))
            else:
                found += node.first("additionalItems" if keyword == "items" else "items", "unevaluatedItems")
        return found


def _leading(node: Node) -> str:
    """Before 2020, `prefixItems` was a list under `items`."""
    return "items" if isinstance(node.keywords.get("items"), list) else "prefixItems"


def exact(number: float) -> Fraction:
    """The number as the client wrote it, not as the nearest float."""
    if isinstance(number, float) and not math.isfinite(number):
        raise Unenforceable("it holds a number that is not finite")
    return Fraction(str(number))


def type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    names = {dict: "object", list: "array", str: "string", float: "number", int: "integer", bool: "boolean"}
    return names.get(type(value), "null")


def shapes_of(nodes: tuple[Node, ...], any_type: bool = False) -> Iterator[Shape]:
    """Whoever writes `properties` and no type means an object. With `any_type`, no such guess is made."""
    types = _types(nodes, any_type)
    for name in TYPES:
        if name in types and not (name == "integer" and "number" in types):
            kind = "number" if name == "integer" else name
            shape = Shape(
                name, tuple(node for node in nodes if node.lists_values or _has_keywords(node, kind))
            )
            if shape.choices != []:
                yield shape


def _has_keywords(node: Node, kind: str) -> bool:
    return any(_TYPE_OF.get(keyword) == kind for keyword in node.keywords)


def _types(nodes: tuple[Node, ...], any_type: bool) -> set[str]:
    stated = [_stated_types(node) for node in nodes if "type" in node.keywords]
    if any_type or stated or any(node.lists_values for node in nodes):
        return set(TYPES).intersection(*stated)
    implied = {_TYPE_OF[keyword] for node in nodes for keyword in node.keywords if keyword in _TYPE_OF}
    return implied or set(TYPES)


def _stated_types(node: Node) -> set[str]:
    stated = node.keywords["type"]
    types = {stated} if isinstance(stated, str) else set(stated)
    types |= {"integer"} if "number" in types else set()
    return types | {"null"} if node.keywords.get("nullable") is True else types
