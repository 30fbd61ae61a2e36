"""The rules for a call's arguments, in each of the notations that families declare."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from app.grammar.inputs import InputRules
from app.grammar.rules import (
    MarkupRules,
    Symbol,
    Symbols,
    Unenforceable,
    counts,
    literal,
    matches_something,
    one_of,
    without,
)
from app.grammar.scalar_rules import bare_string, is_free, within_limits
from app.grammar.schema_graph import Document, Node
from app.grammar.typed_schemas import TypedSchema, by_type
from app.grammar.value_rules import ESCAPE, JSON_STRING, Brackets, ValueRules
from parsers import BareKeys, CallSyntax, Elements, Keywords, Tagged
from parsers.schema import Schema

_UNENCLOSED = Brackets((), (), ())
_UNESCAPED = r"[^'\\\x00-\x1f]"
_PYTHON_CHARACTER = rf"""({_UNESCAPED}|\\(['"]|{ESCAPE}))"""


def arguments_rule(
    markup: MarkupRules,
    syntax: CallSyntax,
    document: Document,
    can_spell: Callable[[str], bool],
    inputs: InputRules | None = None,
) -> Symbol:
    """The rule for arguments that fit the schema. `can_spell` says whether the parser reads a key back.

    For a custom tool, `inputs` makes the rules for the one string that the schema has.
    """
    values: ValueRules
    if notation := _NOTATIONS.get(type(syntax.arguments)):
        values = notation(markup, syntax, document, can_spell, inputs)
    else:
        values = _JsonRules(document, inputs)
    objects = [typed for typed in by_type(document, [document.root]) if typed.type == "object"]
    if not objects:
        raise Unenforceable("its parameters do not describe an object")
    style = syntax.arguments
    if (
        isinstance(style, Tagged)
        and not style.types
        and not all(_reads_back(document, each) for each in objects)
    ):
        document.needs_validation = True
    return values.finished(markup.rules.choice(*([values.typed_value(typed)] for typed in objects)))


def _reads_back(document: Document, arguments: TypedSchema) -> bool:
    """Whether every bare value is sure to fit once the parser has typed it.

    The parser takes a string for a number, say, if the schema allows both, and that number may be out of
    bounds. It also can't tell which option of a union the model is writing, so it allows a key the types of
    them all, where the grammar allows those of one.
    """
    if arguments.key_patterns or (arguments.is_open and any(n.keywords for n in arguments.member_under([]))):
        return False
    as_parsed = Schema.of(document.root.source)
    for key in arguments.keys:
        written = by_type(document, arguments.member(key))
        types = {typed.type for typed in written}
        if as_parsed.member(key).types - {"integer"} != types - {"integer"}:
            return False
        if "string" in types and any(typed.nodes for typed in written if typed.type != "string"):
            return False
    return True


class _JsonRules(ValueRules):
    """Arguments as JSON, and the base of the other notations."""

    def __init__(self, document: Document, inputs: InputRules | None) -> None:
        super().__init__(document)
        self.inputs = inputs

    def string(self, typed: TypedSchema) -> Symbol:
        return self.inputs.quoted('"') if self.inputs else super().string(typed)


class _NestedRules(_JsonRules):
    """Values as JSON or Python literals, in markup that ends at one of the `stops` even inside a string."""

    def __init__(self, document: Document, inputs: InputRules | None, stops: list[str]) -> None:
        super().__init__(document, inputs)
        self._stops = [stop for stop in stops if "\n" not in stop]

    def scalars(self, values: list[Any]) -> Symbols:
        return [self.rules.choice(super().scalars(values), [self.rules.terminal(one_of(map(repr, values)))])]

    def string(self, typed: TypedSchema) -> Symbol:
        if self.inputs:
            return self.rules.choice(*([self.inputs.quoted(quote, self._stops)] for quote in "\"'"))
        if is_free(typed):
            return self.rules.terminal(without(f"{JSON_STRING} | /'{_PYTHON_CHARACTER}*'/u", self._stops))
        if self._stops:
            # llguidance's strings can't be kept free of them.
            self.document.needs_validation = True
        double = super().string(typed)
        if double == self.rules.never:
            return double
        if typed.all("pattern") or typed.all("format"):
            # A pattern is for the text, and only llguidance's strings know how that is escaped.
            single = self.rules.checked(f"/'/ ({bare_string(typed)} & /{_UNESCAPED}*/u) /'/")
        else:
            single = self.rules.terminal(f"/'{_PYTHON_CHARACTER}{counts(*typed.limits('Length'))}'/u")
        return self.rules.choice([double], [single])

    def key(self, key: str) -> Symbols:
        return [self.rules.choice(super().key(key), [literal(repr(key))])]

    def any_key(self) -> Symbols:
        return [self.string(TypedSchema("string", ()))]

    def free_key(self, text: str, declared: list[str]) -> Symbols:
        single = self.quoted_key("'", f"{text} & /[^']*/u", declared)
        return [self.rules.choice(super().free_key(text, declared), [single])]


class _UnquotedRules(_JsonRules):
    """The base of the notations whose keys and strings have no JSON quotes, and so no escapes."""

    # Without quotes around it, a key must hold nothing that any notation uses.
    key_text = r"""/[^\x00-\x20"'<>{}\[\](),:=&\\\/]+/u"""

    def __init__(
        self,
        markup: MarkupRules,
        syntax: CallSyntax,
        document: Document,
        can_spell: Callable[[str], bool],
        inputs: InputRules | None,
    ) -> None:
        super().__init__(document, inputs)
        self.markup = markup
        self.syntax = syntax
        self.style: Any = syntax.arguments
        self.stops = markup.plain(self.value_closers())
        self._can_spell = can_spell

    def value_closers(self) -> tuple[str, ...]:
        """The markers that end a bare string, which it therefore can't hold."""
        return ()

    @cached_property
    def inner(self) -> _NestedRules:
        """The rules for nested values, in the notations that spell only the object of arguments."""
        return _NestedRules(self.document, self.inputs, self.stops)

    def key(self, key: str) -> Symbols:
        return [literal(self.escaped(key)) if self._can_spell(key) else self.rules.never]

    def escaped(self, key: str) -> str:
        return key

    def any_key(self) -> Symbols:
        return self.free_key(self.key_text, [])

    def free_key(self, text: str, declared: list[str]) -> Symbols:
        return [self.rules.terminal(f"{text} & ~{one_of(declared)}" if declared else text)]

    def closed_text(self, typed: TypedSchema, ending: Symbols, besides: str = "") -> Symbol:
        """A bare string and the markup that ends it. Text that matches `besides` passes too."""
        if self.inputs:
            return self.inputs.bare(self.markup, ending, self.stops)

        def make(typed: TypedSchema) -> Symbol:
            text = bare_string(typed) if typed.choices is None else one_of(typed.choices)
            text = without(f"{text} | {besides}" if besides else text, self.stops)
            if typed.nodes and not matches_something(text):
                return self.rules.never
            return self.rules.choice(
                *self.markup.beside_text([ending], self.stops, self.rules.terminal(text))
            )

        return within_limits(typed, make)


class _BareKeyRules(_UnquotedRules):
    """JSON with unquoted keys, and a marker in place of a string's quotes."""

    style: BareKeys

    def value_closers(self) -> tuple[str, ...]:
        return (self.style.quote,)

    def typed_value(self, typed: TypedSchema) -> Symbol:
        if typed.type != "string":
            return super().typed_value(typed)
        quote = self.markup.spell(self.style.quote)
        return self.rules.choice([*quote, self.closed_text(typed, quote)])


class _KeywordRules(_UnquotedRules):
    """Python's keyword arguments: `(port="Brest", days=2)`."""

    def brackets(self, kind: str) -> Brackets:
        return Brackets(['"("'], [self.spaced(",")], ['")"'])

    def member(self, key: Symbols, nodes: list[Node]) -> Symbols:
        return [*key, '"="', self.inner.value(nodes)]


class _TaggedRules(_UnquotedRules):
    """Each argument between tags: `<parameter=port>Brest</parameter>`."""

    style: Tagged

    def value_closers(self) -> tuple[str, ...]:
        """The closers, and the next key's opener, where the parser takes the closer to be forgotten."""
        style = self.style
        if self.inputs:  # There is no next key.
            return style.closer, self.syntax.closer
        return style.closer, self.syntax.closer, style.padding and style.padding + style.before_key

    def brackets(self, kind: str) -> Brackets:
        return _UNENCLOSED

    def escaped(self, key: str) -> str:
        for character, entity in self.style.entities:
            key = key.replace(character, entity)
        return key

    def member(self, key: Symbols, nodes: list[Node]) -> Symbols:
        style, spell, options = self.style, self.markup.spell, by_type(self.document, nodes)
        ending = spell(style.padding + style.closer + style.separator)
        containers = not style.types and any(typed.type in ("object", "array") for typed in options)
        # The parser drops a wrapper, which these rules take for the input's own text.
        self.document.needs_validation |= bool(self.inputs and style.wrapper)
        values = []
        for typed in options:
            stated = style.types.get("number" if typed.type == "integer" else typed.type, "")
            head = spell(style.after_key.replace("{type}", stated) + style.padding)
            if typed.type != "string" or style.quotes_strings:
                values.append([*head, self.inner.typed_value(typed), *ending])
            elif containers and typed.choices is None and not is_free(typed):
                # The lexer would take a container for this string, and lose it where the string has to end.
                self.document.needs_validation = True
                values.append([*head, self.closed_text(typed, ending, besides=r"/[\[{].*/su")])
            else:
                values.append([*head, self.closed_text(typed, ending)])
        return [*spell(style.before_key), *key, self.rules.choice(*values)]


class _ElementRules(_UnquotedRules):
    """Nested elements that are named by their keys: `<port>Brest</port>`."""

    style: Elements

    @cached_property
    def _beside_strings(self) -> list[tuple[Symbol, list[Symbols]]]:
        """Rules for values that may stand where a string may. `finished` defines them, once it can."""
        return []

    def finished(self, rule: Symbol) -> Symbol:
        for name, containers in self._beside_strings:
            self.rules.define(name, self.markup.beside_text(containers, self.stops))
        return super().finished(rule)

    def value_closers(self) -> tuple[str, ...]:
        return (self.style.prefix + "<",)

    def brackets(self, kind: str) -> Brackets:
        return _UNENCLOSED

    def member(self, key: Symbols, nodes: list[Node]) -> Symbols:
        if self.inputs:
            return self._input_element(key, self.inputs)
        # An empty element fits several types, and a grammar can't make the two tags of a free key agree.
        self.document.needs_validation = True
        spell, options = self.markup.spell, by_type(self.document, nodes)
        ending = spell(self.style.prefix + "</")
        values: list[Symbols] = [
            [self.typed_value(typed), *ending] for typed in options if typed.type != "string"
        ]
        strings = [[self.closed_text(typed, ending)] for typed in options if typed.type == "string"]
        if strings and self.stops:
            rule = self.rules.declare()
            self._beside_strings.append((rule, values))
            values = [[rule]]
        return [
            *spell(self.style.prefix + "<"),
            *key,
            '">"',
            self.rules.choice(*values, *strings),
            *key,
            '">"',
        ]

    def _input_element(self, key: Symbols, inputs: InputRules) -> Symbols:
        """A custom tool's input. Where tags have no prefix, it may hold any but those of its own call."""
        prefix, name, stops = self.style.prefix, json.loads(key[0]), self.stops
        if not prefix:
            self.document.needs_validation = True
            closers = self.syntax.closer, self.syntax.section_closer
            stops = self.markup.plain([f"<{name}>", f"</{name}>", *map(str.strip, closers)])
        opener, closer = (self.markup.spell(f"{prefix}<{slash}{name}>") for slash in ("", "/"))
        return [*opener, inputs.bare(self.markup, closer, stops)]

    def item(self, nodes: list[Node]) -> Symbols:
        return self.member([literal(self.style.item)], nodes)


_NOTATIONS: dict[type, type[_UnquotedRules]] = {
    Keywords: _KeywordRules,
    BareKeys: _BareKeyRules,
    Tagged: _TaggedRules,
    Elements: _ElementRules,
}
