"""The rules for values that fit a schema, written as JSON. Other notations change only the spelling."""

import json
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from app.grammar.regexes import translate
from app.grammar.rules import (
    ANY_TEXT,
    Symbol,
    Symbols,
    TooLarge,
    Unenforceable,
    literal,
    matches_something,
    one_of,
)
from app.grammar.scalar_rules import bare_string, is_free, json_string, number_rule, within_limits
from app.grammar.schema_graph import Document, Node
from app.grammar.typed_schemas import Shape, relax_overlaps, shapes

MAX_MEMBERS = 1000
_MAX_DISTINCT = 64
_MAX_KEY_PATTERNS = 16

# An escape after its backslash. A surrogate comes only as one of a pair.
ESCAPE = r"[\\\/bfnrt]|u(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})"
JSON_STRING = rf'/"([^"\\\x00-\x1f]|\\("|{ESCAPE}))*"/u'
# Whitespace is one space or one indented line break, so a model can't write it for ever.
_BREAK = r"\n[ \t]{0,32}"


class Brackets(NamedTuple):
    opener: Symbols
    separator: Symbols
    closer: Symbols


class Part(NamedTuple):
    symbols: Symbols
    required: bool


class Values:
    """Members are written in the schema's order."""

    # The text of a key that the schema doesn't declare, where it has to be told from other keys.
    key_text = r'/[^"\\\x00-\x1f]*/u'

    def __init__(self, document: Document) -> None:
        self.rules = document.rules
        self.document = document
        self._made: dict[Shape, Symbol] = {}
        self._values: dict[tuple[Node, ...], Symbol] = {}

    def root(self) -> Symbol:
        return self.finished(self.value([self.document.root]))

    def finished(self, rule: Symbol) -> Symbol:
        relax_overlaps(self.document)
        if not self.rules.can_finish(rule):
            raise Unenforceable("no value fits the schema, or none that this model can write")
        self.rules.relaxed |= self.document.relaxed
        return rule

    def value(self, nodes: Iterable[Node]) -> Symbol:
        key = tuple(nodes)
        if key not in self._values:
            options = [self.shape(shape) for shape in shapes(self.document, key)]
            self._values[key] = (
                options[0] if len(options) == 1 else self.rules.choice(*([o] for o in options))
            )
        return self._values[key]

    def shape(self, shape: Shape) -> Symbol:
        if shape not in self._made:
            self._made[shape] = self.rules.declare()
            self.rules.define(self._made[shape], self._options(shape))
        return self._made[shape]

    def _options(self, shape: Shape) -> list[Symbols]:
        if shape.choices is not None and shape.type in ("object", "array"):
            return [[self.value([self._only(choice)])] for choice in map(_described, shape.choices)]
        if shape.choices is not None:
            return [self.scalars(shape.choices)]
        match shape.type:
            case "object":
                return [self._object(shape)]
            case "array":
                return [self._array(shape)]
            case "string":
                return [[within_limits(shape, self.string)]]
            case "boolean":
                return [self.scalars([True, False])]
            case "null":
                return [self.scalars([None])]
        return [[number_rule(self.rules, shape)]]

    def _only(self, schema: dict[str, Any]) -> Node:
        return self.document.node(schema, "#", None)

    def _object(self, shape: Shape) -> Symbols:
        names = shapes(self.document, [name for node in shape.nodes for name in node.given("propertyNames")])
        names = [name for name in names if name.type == "string"]
        parts = []
        for key in shape.keys:
            is_allowed = any(not name.nodes or name.admits(key) for name in names)
            written = self.key(key) if is_allowed else [self.rules.never]
            parts.append(Part(self.member(written, shape.member(key)), key in shape.required))

        least, most = shape.limits("Properties")
        declared, required = len(shape.keys), len(shape.required)
        others = self._other_members(shape, names)
        if most is not None and most < max(least, required):
            return [self.rules.never]
        if most is not None and (most < declared or (others and required < declared)):
            shape.relax("maxProperties")
        # A grammar can't keep undeclared keys from repeating, so only one of them counts.
        if least > max(required, 1):
            shape.relax("minProperties")
        room = None if most is None else most - required
        if others and room != 0:
            several = self._several("object", [self.rules.choice(*others)], 1, room)
            parts.append(Part(several, required=least > declared))
        elif least > declared:
            return [self.rules.never]
        return self._enclose("object", parts, least)

    def _other_members(self, shape: Shape, names: list[Shape]) -> list[Symbols]:
        """Those with keys that the schema doesn't declare by name."""
        if not shape.is_open and not shape.key_patterns:
            return []
        if names == [Shape("string", ())] and not shape.keys and not shape.key_patterns:
            return [self.member(self.any_key(), shape.member_under([]))]
        members, keys = [], [self.key_text]
        for name in names:
            listed = [key for key in name.choices or () if key not in shape.keys]
            members += [self.member(self.key(key), shape.member(key)) for key in listed]
        free = [bare_string(name) for name in names if name.choices is None]
        if not free:
            return members
        if ANY_TEXT not in free:
            keys.append(f"({' | '.join(free)})")
        for text, nodes in self._by_pattern(shape, " & ".join(keys)):
            undeclared = f"{text} & ~{one_of(shape.keys)}" if shape.keys else text
            if text == self.key_text or matches_something(undeclared):
                members.append(self.member(self.free_key(text, shape.keys), nodes))
        return members

    def _by_pattern(self, shape: Shape, keys: str) -> list[tuple[str, list[Node]]]:
        """Sorts keys by the `patternProperties` that they match, and gives each sort's subschemas."""
        patterns = {pattern: translate(pattern, search=True) for pattern in shape.key_patterns}
        if len(patterns) > _MAX_KEY_PATTERNS or any(each.lacks for each in patterns.values()):
            shape.relax("patternProperties")
            return [(keys, [])]
        terms = {pattern: f"/{each.regex}/u" for pattern, each in patterns.items()}
        if any(matches_something(f"{one} & {other}") for one, other in combinations(terms.values(), 2)):
            shape.relax("patternProperties")
        sorts = [(f"{keys} & {term}", shape.member_under([pattern])) for pattern, term in terms.items()]
        if shape.is_open:
            sorts.append((" & ~".join([keys, *terms.values()]), shape.member_under([])))
        return sorts

    def _array(self, shape: Shape) -> Symbols:
        least, most = shape.limits("Items")
        if most is not None and least > most:
            return [self.rules.never]
        if shape.all("uniqueItems") and (most is None or most > 1):
            if distinct := self._distinct(shape, least, most):
                return distinct
            shape.relax("uniqueItems")
        leading = shape.leading_items if most is None else min(shape.leading_items, most)
        _check_length(leading)
        opener, separator, closer = self.brackets("array")
        # What may follow each count of leading items, from the last to the first.
        rest: list[Symbols] = []
        if most is None or most > leading:
            more = None if most is None else most - leading
            rest = [
                [
                    *self._several("array", self.item(shape.item(leading)), max(least - leading, 1), more),
                    *closer,
                ]
            ]
        for count in range(leading, 0, -1):
            endings = [closer] if count >= least else []
            following = self.rules.choice(*endings, *([*separator, *option] for option in rest))
            rest = [[*self.item(shape.item(count - 1)), following]]
        if not least:
            rest.append(closer)
        return [*opener, self.rules.choice(*rest)]

    def _distinct(self, shape: Shape, least: int, most: int | None) -> Symbols | None:
        """A set can be enforced if its items come from a short list of strings and integers."""
        lists = [item.choices for item in shapes(self.document, shape.item(0))]
        listed = [value for values in lists for value in values or ()]
        if None in lists or shape.leading_items or not all(type(value) in (str, int) for value in listed):
            return None
        values = list(dict.fromkeys(listed))
        if not max(least, 1) <= len(values) <= _MAX_DISTINCT:
            return None
        items = [self.item([self._only({"const": value})]) for value in values]
        opener, separator, closer = self.brackets("array")
        options = [[self.rules.distinct(items, separator, least, min(most or len(values), len(values)))]]
        if not least:
            options.append([])
        return [*opener, self.rules.choice(*options), *closer]

    def _several(self, kind: str, part: Symbols, least: int, most: int | None) -> Symbols:
        more = [*self.brackets(kind).separator, *part]
        return [*part, self.rules.repeat(more, least - 1, None if most is None else most - 1)]

    def _enclose(self, kind: str, parts: Sequence[Part], least: int) -> Symbols:
        """Each part has two rules: as the first that is written, and as a later one."""
        _check_length(len(parts))
        opener, separator, closer = self.brackets(kind)
        later = self.rules.choice(closer)
        first = self.rules.never if least else later
        last_first = next((at for at, part in enumerate(parts) if part.required), len(parts))
        for at, (symbols, required) in reversed(list(enumerate(parts))):
            if at <= last_first:
                first = self.rules.choice([*symbols, later], *([] if required else [[first]]))
            if at > 0:
                later = self.rules.choice([*separator, *symbols, later], *([] if required else [[later]]))
        return [*opener, first]

    # The spelling.

    def spaced(self, punctuation: str) -> Symbol:
        """A bracket, comma or colon, with the whitespace that may go with it."""
        if punctuation in "}]":
            return self.rules.terminal(f"/({_BREAK})?/ {literal(punctuation)}")
        if punctuation == ":":
            return self.rules.terminal("/: ?/")
        return self.rules.terminal(f"{literal(punctuation)} /( |{_BREAK})?/")

    def brackets(self, kind: str) -> Brackets:
        opener, closer = ("{", "}") if kind == "object" else ("[", "]")
        return Brackets([self.spaced(opener)], [self.spaced(",")], [self.spaced(closer)])

    def scalars(self, values: list[Any]) -> Symbols:
        whole = [int(value) for value in values if isinstance(value, float) and value.is_integer()]
        return [
            self.rules.terminal(one_of(json.dumps(value, ensure_ascii=False) for value in values + whole))
        ]

    def string(self, shape: Shape) -> Symbol:
        if is_free(shape):
            return self.rules.terminal(JSON_STRING)
        least, most = shape.limits("Length")
        if shape.all("pattern") or shape.all("format") or (most is not None and least > most):
            return self.rules.tried(json_string(shape))
        return self.rules.choice([json_string(shape)])

    def key(self, key: str) -> Symbols:
        return [literal(json.dumps(key, ensure_ascii=False))]

    def any_key(self) -> Symbols:
        return [self.rules.terminal(JSON_STRING)]

    def free_key(self, text: str, declared: list[str]) -> Symbols:
        return [self.quoted_key('"', text, declared)]

    def quoted_key(self, quote: str, text: str, declared: list[str]) -> Symbol:
        """With the exception outermost, llguidance sees that most tokens are allowed without trying each."""
        key = f"{literal(quote)} ({text}) {literal(quote)}"
        if declared:
            key += f" & ~{one_of(quote + name + quote for name in declared)}"
        return self.rules.terminal(key)

    def member(self, key: Symbols, nodes: list[Node]) -> Symbols:
        return [*key, self.spaced(":"), self.value(nodes)]

    def item(self, nodes: list[Node]) -> Symbols:
        return [self.value(nodes)]


class CompactValues(Values):
    """JSON with no whitespace between its tokens."""

    def spaced(self, punctuation: str) -> Symbol:
        return literal(punctuation)


def _described(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    """A schema that only this value fits."""
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "minItems": len(value), "items": False}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _check_length(count: int) -> None:
    if count > MAX_MEMBERS:
        raise TooLarge(f"one object or array declares more than {MAX_MEMBERS} members")
