"""The rules for values that fit a schema, written as JSON. Other notations change only the spelling."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from app.generation.constraints.automata import Item
from app.generation.constraints.characters import quoted
from app.generation.constraints.exclusion import check_exclusive
from app.generation.constraints.numbers import number_rule
from app.generation.constraints.pattern_rules import pattern_rule
from app.generation.constraints.patterns import BadPattern, any_text, parse
from app.generation.constraints.rules import Rules, Symbol, Symbols, Unenforceable, literal
from app.generation.constraints.schema import Document
from app.generation.constraints.shapes import Node, Shape
from app.generation.constraints.strings import other_than, string_pattern

MOST_MEMBERS = 500
# Whitespace is one space or one indented line break, so a model can't write it for ever.
_BREAK = r'"\n" [ \t]{0,32}'


class Brackets(NamedTuple):
    opener: Symbols
    separator: Symbols
    closer: Symbols


class Part(NamedTuple):
    symbols: Symbols
    required: bool


class Values:
    """Members are written in the schema's order."""

    # What keys that the schema doesn't declare may not hold.
    reserved_in_keys = ""

    def __init__(self, rules: Rules, document: Document) -> None:
        self.rules = rules
        self.document = document
        self._made: dict[Shape, Symbol] = {}

    def root(self) -> Symbol:
        return self.finished(self.value([self.document.root]))

    def finished(self, rule: Symbol) -> Symbol:
        check_exclusive(self.document, self.rules)
        if not self.rules.can_finish(rule):
            raise Unenforceable("no value fits the schema")
        return rule

    def value(self, nodes: Iterable[Node]) -> Symbol:
        return self.rules.choice(*([self.shape(shape)] for shape in self.shapes(nodes)))

    def shapes(self, nodes: Iterable[Node]) -> list[Shape]:
        shapes = self.document.shapes(nodes)
        if any(shape.type == "number" for shape in shapes):
            # Pydantic's Decimal is a number, or a string under a pattern that looks ahead.
            return [shape for shape in shapes if not _has_bad_pattern(shape)]
        return shapes

    def shape(self, shape: Shape) -> Symbol:
        if shape not in self._made:
            self._made[shape] = self.rules.declare()
            self.rules.define(self._made[shape], self._options(shape))
        return self._made[shape]

    def _options(self, shape: Shape) -> list[Symbols]:
        if (choices := shape.choices) is not None:
            return [self.constant(choice) for choice in choices]
        match shape.type:
            case "object":
                return [self.object(shape)]
            case "array":
                return [self.array(shape)]
            case "string":
                least, most = shape.limits("Length")
                return [] if most is not None and least > most else [self.string(string_pattern(shape))]
            case "boolean":
                return [self.scalar(True), self.scalar(False)]
            case "null":
                return [self.scalar(None)]
        return [[number_rule(self.rules, shape)]]

    def constant(self, value: Any) -> Symbols:
        if isinstance(value, dict):
            schema = {
                "properties": {key: {"const": item} for key, item in value.items()},
                "required": [*value],
            }
            return [self.value([self.document.node(schema | {"additionalProperties": False}, "#")])]
        if isinstance(value, list):
            return self.enclose(
                "array", [Part(self.item([self.rules.choice(self.constant(v))]), True) for v in value]
            )
        return self.scalar(value)

    def object(self, shape: Shape) -> Symbols:
        keys, required, (least, most) = shape.keys, shape.required, shape.limits("Properties")
        if keys and (shape.all("patternProperties") or shape.all("propertyNames")):
            raise Unenforceable(
                f"at {shape.path}, a rule for all keys can't be joined with declared properties"
            )
        parts = [Part(self.member(self.key(key), shape.member(key)), key in required) for key in keys]
        # A grammar can't keep keys from repeating, so only one undeclared key counts towards the least.
        if least > max(len(required), not keys) or (most is not None and most < len(keys)):
            raise Unenforceable(f"at {shape.path}, the number of properties can't be enforced")
        room = None if most is None else most - len(keys)
        if room != 0 and (shape.is_open or least > len(keys)):
            parts.append(Part(self._several("object", self.other_member(shape), 1, room), least > len(keys)))
        return self.enclose("object", parts)

    def other_member(self, shape: Shape) -> Symbols:
        patterned = [
            (node, key) for node in shape.nodes for key in node.keywords.get("patternProperties", ())
        ]
        names = [child for node in shape.nodes for child in node.first("propertyNames")]
        if len(patterned) + bool(names) > 1:
            raise Unenforceable(f"at {shape.path}, only one rule for keys can be enforced")
        if patterned:
            node, pattern = patterned[0]
            others = Shape("object", tuple(other for other in shape.nodes if other is not node))
            key = self.free_key(parse(pattern, search=True))
            return self.member(key, [node.child("patternProperties", pattern), *others.member(None)])
        free = other_than(shape.keys, self.reserved_in_keys)
        keys: list[Symbols] = []
        for name in (name for name in self.document.shapes(names) if name.type == "string"):
            listed = name.choices
            keys += [self.free_key(string_pattern(name) or free)] if listed is None else map(self.key, listed)
        return self.member([self.rules.choice(*keys)], shape.member(None))

    def array(self, shape: Shape) -> Symbols:
        least, most = shape.limits("Items")
        if most is not None and least > most:
            return [self.rules.choice()]
        if any(shape.all("uniqueItems")) and (most is None or most > 1):
            return self._distinct(shape)
        leading = shape.leading_items if most is None else min(shape.leading_items, most)
        _check_length(leading)
        opener, separator, closer = self.brackets("array")
        rest: list[Symbols] = [] if least > leading else [closer]
        if most is None or most > leading:
            item = self.item([self.value(shape.item(leading))])
            several = self._several("array", item, max(least - leading, 1), most and most - leading)
            rest.append([*(separator if leading else ()), *several, *closer])
        for at in reversed(range(leading)):
            item = self.item([self.value(shape.item(at))])
            rest = [[*(separator if at else ()), *item, self.rules.choice(*rest)], *[closer] * (at >= least)]
        return [*opener, self.rules.choice(*rest)]

    def _distinct(self, shape: Shape) -> Symbols:
        """Listed values stay distinct by coming in the order of their list."""
        lists = [item.choices for item in self.document.shapes(shape.item(0))]
        values = list({repr(value): value for values in lists for value in values or ()}.values())
        least, most = shape.limits("Items")
        if None in lists or shape.leading_items or least > 1 or (most is not None and most < len(values)):
            raise Unenforceable(f"a grammar can't enforce the keyword 'uniqueItems' at {shape.path}")
        parts = [Part(self.item([self.rules.choice(self.constant(value))]), False) for value in values]
        return self.enclose("array", parts, may_be_empty=not least)

    def _several(self, kind: str, part: Symbols, least: int, most: int | None) -> Symbols:
        more = [*self.brackets(kind).separator, *part]
        return [*part, self.rules.repeat(more, least - 1, None if most is None else most - 1)]

    def enclose(self, kind: str, parts: Sequence[Part], may_be_empty: bool = True) -> Symbols:
        """Each part has two rules: as the first that is written, and as a later one."""
        _check_length(len(parts))
        opener, separator, closer = self.brackets(kind)
        later = self.rules.choice(closer)
        first = later if may_be_empty else self.rules.choice()
        for symbols, required in reversed(parts):
            first = self.rules.choice([*symbols, later], *[[first]] * (not required))
            later = self.rules.choice([*separator, *symbols, later], *[[later]] * (not required))
        return [*opener, first]

    # The spelling.

    @property
    def space(self) -> Symbol:
        return self.rules.choice((), ['" "'], [_BREAK], before=r"[^ \t\n]")

    def brackets(self, kind: str) -> Brackets:
        opener, closer = "{}" if kind == "object" else "[]"
        last = self.rules.choice((), [_BREAK], before=r"[}\]]")
        return Brackets([literal(opener), self.space], ['","', self.space], [last, literal(closer)])

    def scalar(self, value: Any) -> Symbols:
        if isinstance(value, float) and not math.isfinite(value):
            raise Unenforceable("a listed value is not a finite number")
        return [literal(json.dumps(value, ensure_ascii=False))]

    def string(self, pattern: list[Item] | None) -> Symbols:
        return [
            literal('"'),
            pattern_rule(self.rules, any_text() if pattern is None else pattern, quoted('"')),
        ]

    def key(self, key: str) -> Symbols:
        return self.scalar(key)

    def free_key(self, pattern: list[Item]) -> Symbols:
        return self.string(pattern)

    def member(self, key: Symbols, nodes: list[Node]) -> Symbols:
        return [*key, '":"', self.rules.optional('" "'), self.value(nodes)]

    def item(self, value: Symbols) -> Symbols:
        return value


def _check_length(count: int) -> None:
    if count > MOST_MEMBERS:
        raise Unenforceable(f"one object or array declares more than {MOST_MEMBERS} members")


def _has_bad_pattern(shape: Shape) -> bool:
    try:
        string_pattern(shape)
    except BadPattern:
        return True
    return False
