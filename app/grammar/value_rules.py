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
from app.grammar.typed_schemas import TypedSchema, by_type, relax_overlaps

MAX_MEMBERS = 1000
_MAX_DISTINCT = 64
_MAX_KEY_PATTERNS = 16

# An escape after its backslash. A surrogate comes only as one of a pair.
ESCAPE = r"[\\\/bfnrt]|u(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})"
JSON_STRING = rf'/"([^"\\\x00-\x1f]|\\("|{ESCAPE}))*"/u'
# Whitespace is one space or one indented line break, so a model can't write it for ever.
_BREAK = r"\n[ \t]{0,32}"


class Brackets(NamedTuple):
    """The punctuation of an object or an array."""

    opener: Symbols
    separator: Symbols
    closer: Symbols


class _Part(NamedTuple):
    """A member of an object, or all its undeclared ones."""

    symbols: Symbols
    required: bool


class ValueRules:
    """Makes the rules for the values of one schema. Members are written in the schema's order."""

    # The text of a key that the schema doesn't declare, where it has to be told from other keys.
    key_text = r'/[^"\\\x00-\x1f]*/u'

    def __init__(self, document: Document) -> None:
        self.rules = document.rules
        self.document = document
        self._made: dict[TypedSchema, Symbol] = {}
        self._values: dict[tuple[Node, ...], Symbol] = {}

    def root(self) -> Symbol:
        """The rule for the schema as a whole."""
        return self.finished(self.value([self.document.root]))

    def finished(self, rule: Symbol) -> Symbol:
        """Check that some value fits the root's rule, and report the relaxed keywords."""
        relax_overlaps(self.document)
        if not self.rules.can_finish(rule):
            raise Unenforceable("no value fits the schema, or none that this model can write")
        self.rules.relaxed |= self.document.relaxed
        return rule

    def value(self, nodes: Iterable[Node]) -> Symbol:
        """The rule for a value that fits all of these subschemas."""
        key = tuple(nodes)
        if key not in self._values:
            options = [self.typed_value(typed) for typed in by_type(self.document, key)]
            self._values[key] = (
                options[0] if len(options) == 1 else self.rules.choice(*([o] for o in options))
            )
        return self._values[key]

    def typed_value(self, typed: TypedSchema) -> Symbol:
        """The rule for a value of one type."""
        if typed not in self._made:
            self._made[typed] = self.rules.declare()
            self.rules.define(self._made[typed], self._options(typed))
        return self._made[typed]

    def _options(self, typed: TypedSchema) -> list[Symbols]:
        if typed.choices is not None and typed.type in ("object", "array"):
            return [[self.value([self._new_node(choice)])] for choice in map(_schema_of, typed.choices)]
        if typed.choices is not None:
            return [self.scalars(typed.choices)]
        match typed.type:
            case "object":
                return [self._object(typed)]
            case "array":
                return [self._array(typed)]
            case "string":
                return [[within_limits(typed, self.string)]]
            case "boolean":
                return [self.scalars([True, False])]
            case "null":
                return [self.scalars([None])]
        return [[number_rule(self.rules, typed)]]

    def _new_node(self, schema: dict[str, Any]) -> Node:
        return self.document.node(schema, "#", None)

    def _object(self, typed: TypedSchema) -> Symbols:
        names = by_type(self.document, [name for node in typed.nodes for name in node.given("propertyNames")])
        names = [name for name in names if name.type == "string"]
        parts = []
        for key in typed.keys:
            is_allowed = any(not name.nodes or name.admits(key) for name in names)
            written = self.key(key) if is_allowed else [self.rules.never]
            parts.append(_Part(self.member(written, typed.member(key)), key in typed.required))

        min_count, max_count = typed.limits("Properties")
        declared, required = len(typed.keys), len(typed.required)
        others = self._other_members(typed, names)
        if max_count is not None and max_count < max(min_count, required):
            return [self.rules.never]
        if max_count is not None and (max_count < declared or (others and required < declared)):
            typed.relax("maxProperties")
        # A grammar can't keep undeclared keys from repeating, so only one of them counts.
        if min_count > max(required, 1):
            typed.relax("minProperties")
        room = None if max_count is None else max_count - required
        if others and room != 0:
            several = self._several("object", [self.rules.choice(*others)], 1, room)
            parts.append(_Part(several, required=min_count > declared))
        elif min_count > declared:
            return [self.rules.never]
        return self._enclose("object", parts, min_count)

    def _other_members(self, typed: TypedSchema, names: list[TypedSchema]) -> list[Symbols]:
        """The options for a member whose key the schema doesn't declare by name."""
        if not typed.is_open and not typed.key_patterns:
            return []
        if names == [TypedSchema("string", ())] and not typed.keys and not typed.key_patterns:
            return [self.member(self.any_key(), typed.member_under([]))]
        members, keys = [], [self.key_text]
        for name in names:
            listed = [key for key in name.choices or () if key not in typed.keys]
            members += [self.member(self.key(key), typed.member(key)) for key in listed]
        free = [bare_string(name) for name in names if name.choices is None]
        if not free:
            return members
        if ANY_TEXT not in free:
            keys.append(f"({' | '.join(free)})")
        for text, nodes in self._by_pattern(typed, " & ".join(keys)):
            undeclared = f"{text} & ~{one_of(typed.keys)}" if typed.keys else text
            if text == self.key_text or matches_something(undeclared):
                members.append(self.member(self.free_key(text, typed.keys), nodes))
        return members

    def _by_pattern(self, typed: TypedSchema, keys: str) -> list[tuple[str, list[Node]]]:
        """Group keys by the `patternProperties` that they match: each group's expression and subschemas."""
        patterns = {pattern: translate(pattern, search=True) for pattern in typed.key_patterns}
        if len(patterns) > _MAX_KEY_PATTERNS or any(each.unsupported for each in patterns.values()):
            typed.relax("patternProperties")
            return [(keys, [])]
        terms = {pattern: f"/{each.regex}/u" for pattern, each in patterns.items()}
        if any(matches_something(f"{one} & {other}") for one, other in combinations(terms.values(), 2)):
            typed.relax("patternProperties")
        groups = [(f"{keys} & {term}", typed.member_under([pattern])) for pattern, term in terms.items()]
        if typed.is_open:
            groups.append((" & ~".join([keys, *terms.values()]), typed.member_under([])))
        return groups

    def _array(self, typed: TypedSchema) -> Symbols:
        min_count, max_count = typed.limits("Items")
        if max_count is not None and min_count > max_count:
            return [self.rules.never]
        if typed.all("uniqueItems") and (max_count is None or max_count > 1):
            if distinct := self._distinct(typed, min_count, max_count):
                return distinct
            typed.relax("uniqueItems")
        leading = typed.leading_items if max_count is None else min(typed.leading_items, max_count)
        _check_length(leading)
        opener, separator, closer = self.brackets("array")
        # What may follow each count of leading items, from the last to the first.
        rest: list[Symbols] = []
        if max_count is None or max_count > leading:
            more = None if max_count is None else max_count - leading
            rest = [
                [
                    *self._several(
                        "array", self.item(typed.item(leading)), max(min_count - leading, 1), more
                    ),
                    *closer,
                ]
            ]
        for count in range(leading, 0, -1):
            endings = [closer] if count >= min_count else []
            following = self.rules.choice(*endings, *([*separator, *option] for option in rest))
            rest = [[*self.item(typed.item(count - 1)), following]]
        if not min_count:
            rest.append(closer)
        return [*opener, self.rules.choice(*rest)]

    def _distinct(self, typed: TypedSchema, min_count: int, max_count: int | None) -> Symbols | None:
        """An array without repeats, if its items come from a short list of strings and integers."""
        lists = [item.choices for item in by_type(self.document, typed.item(0))]
        listed = [value for values in lists for value in values or ()]
        if None in lists or typed.leading_items or not all(type(value) in (str, int) for value in listed):
            return None
        values = list(dict.fromkeys(listed))
        if not max(min_count, 1) <= len(values) <= _MAX_DISTINCT:
            return None
        items = [self.item([self._new_node({"const": value})]) for value in values]
        opener, separator, closer = self.brackets("array")
        options = [
            [self.rules.distinct(items, separator, min_count, min(max_count or len(values), len(values)))]
        ]
        if not min_count:
            options.append([])
        return [*opener, self.rules.choice(*options), *closer]

    def _several(self, kind: str, part: Symbols, min_count: int, max_count: int | None) -> Symbols:
        """One or more of a part, with separators between them."""
        more = [*self.brackets(kind).separator, *part]
        return [*part, self.rules.repeat(more, min_count - 1, None if max_count is None else max_count - 1)]

    def _enclose(self, kind: str, parts: Sequence[_Part], min_count: int) -> Symbols:
        """The parts in their brackets, in order, where any that is not required may be left out.

        Each part has two rules: as the first that is written, and as a later one.
        """
        _check_length(len(parts))
        opener, separator, closer = self.brackets(kind)
        later = self.rules.choice(closer)
        first = self.rules.never if min_count else later
        last_first = next((at for at, part in enumerate(parts) if part.required), len(parts))
        for at, (symbols, required) in reversed(list(enumerate(parts))):
            if at <= last_first:
                first = self.rules.choice([*symbols, later], *([] if required else [[first]]))
            if at > 0:
                later = self.rules.choice([*separator, *symbols, later], *([] if required else [[later]]))
        return [*opener, first]

    # Other notations override the methods from here on.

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

    def string(self, typed: TypedSchema) -> Symbol:
        if is_free(typed):
            return self.rules.terminal(JSON_STRING)
        min_length, max_length = typed.limits("Length")
        if (
            typed.all("pattern")
            or typed.all("format")
            or (max_length is not None and min_length > max_length)
        ):
            return self.rules.checked(json_string(typed))
        return self.rules.choice([json_string(typed)])

    def key(self, key: str) -> Symbols:
        return [literal(json.dumps(key, ensure_ascii=False))]

    def any_key(self) -> Symbols:
        return [self.rules.terminal(JSON_STRING)]

    def free_key(self, text: str, declared: list[str]) -> Symbols:
        """A key that matches the expression `text`, and is none of the `declared` ones."""
        return [self.quoted_key('"', text, declared)]

    def quoted_key(self, quote: str, text: str, declared: list[str]) -> Symbol:
        """The terminal for a `free_key` in these quotes.

        With the exception outermost, llguidance sees that most tokens are allowed without trying each.
        """
        key = f"{literal(quote)} ({text}) {literal(quote)}"
        if declared:
            key += f" & ~{one_of(quote + name + quote for name in declared)}"
        return self.rules.terminal(key)

    def member(self, key: Symbols, nodes: list[Node]) -> Symbols:
        return [*key, self.spaced(":"), self.value(nodes)]

    def item(self, nodes: list[Node]) -> Symbols:
        return [self.value(nodes)]


class CompactValueRules(ValueRules):
    """JSON with no whitespace between its tokens."""

    def spaced(self, punctuation: str) -> Symbol:
        return literal(punctuation)


def _schema_of(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    """A schema that only this value fits."""
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "minItems": len(value), "items": False}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _check_length(count: int) -> None:
    if count > MAX_MEMBERS:
        raise TooLarge(f"one object or array declares more than {MAX_MEMBERS} members")
