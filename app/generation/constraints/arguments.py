"""A call's arguments, in each of the notations that families declare."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from app.generation.constraints.automata import Item
from app.generation.constraints.characters import Alphabet, quoted
from app.generation.constraints.markup import Markup
from app.generation.constraints.pattern_rules import pattern_rule
from app.generation.constraints.patterns import any_text
from app.generation.constraints.rules import Symbol, Symbols, Unenforceable, literal
from app.generation.constraints.schema import Document
from app.generation.constraints.shapes import Node, Shape
from app.generation.constraints.strings import free_of
from app.generation.constraints.values import Brackets, Values
from parsers import BareKeys, CallSyntax, Elements, Keywords, Tagged

# Without quotes around it, a key must hold nothing that any notation uses.
_PUNCTUATION = "".join(map(chr, range(33))) + "\"'<>{}[](),:=&\\/"
_BARE_KEY = Alphabet(reserved=_PUNCTUATION)
_UNENCLOSED = Brackets((), (), ())


def arguments_rule(
    markup: Markup, syntax: CallSyntax, schema: Any, check_key: Callable[[str], None]
) -> Symbol:
    """`check_key` refuses a key that the parser would not read back."""
    document = Document(schema, markup.rules)
    notation = _NOTATIONS.get(type(syntax.arguments))
    values = notation(markup, syntax, document, check_key) if notation else Values(markup.rules, document)
    shapes = [shape for shape in values.shapes([values.document.root]) if shape.type == "object"]
    if not shapes:
        raise Unenforceable("its parameters do not describe an object")
    return values.finished(markup.rules.choice(*([values.shape(shape)] for shape in shapes)))


def _check_free_of(stops: list[str], value: Any) -> None:
    if isinstance(value, str) and any(stop in value for stop in stops):
        raise Unenforceable(f"the value {value[:80]!r} holds the markup of this model's calls")


class _Unquoted(Values):
    """Keys stand as they are, and so do strings, up to one of the `stops`."""

    reserved_in_keys = _PUNCTUATION

    def __init__(
        self, markup: Markup, syntax: CallSyntax, document: Document, check_key: Callable[[str], None]
    ) -> None:
        super().__init__(markup.rules, document)
        self.markup = markup
        self.syntax = syntax
        self.style: Any = syntax.arguments
        self._check_key = check_key

    @property
    def stops(self) -> tuple[str, ...]:
        return ()

    def key(self, key: str) -> Symbols:
        self._check_key(key)
        return [literal(key)]

    def free_key(self, pattern: list[Item]) -> Symbols:
        return [pattern_rule(self.rules, pattern, _BARE_KEY)]

    def scalar(self, value: Any) -> Symbols:
        if not isinstance(value, str):
            return super().scalar(value)
        _check_free_of(self.markup.plain(self.stops), value)
        return [literal(value)]

    def string(self, pattern: list[Item] | None) -> Symbols:
        if pattern is None:
            return [self.markup.text_without(self.stops)]
        return [pattern_rule(self.rules, pattern, self.markup.alphabet_without(self.stops))]


class _BareKeys(_Unquoted):
    style: BareKeys

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.style.quote,)

    def _quoted(self, text: Symbols) -> Symbols:
        quote = self.markup.spell(self.style.quote)
        return [*quote, *text, *quote]

    def scalar(self, value: Any) -> Symbols:
        return self._quoted(super().scalar(value)) if isinstance(value, str) else super().scalar(value)

    def string(self, pattern: list[Item] | None) -> Symbols:
        return self._quoted(super().string(pattern))


class _Nested(Values):
    """JSON or Python literals, within markup that ends at one of the `stops` even inside a string."""

    def __init__(self, outer: Values, stops: list[str]) -> None:
        super().__init__(outer.rules, outer.document)
        self._stops = [stop for stop in stops if "\n" not in stop]

    def scalar(self, value: Any) -> Symbols:
        _check_free_of(self._stops, value)
        return [self.rules.choice(super().scalar(value), [literal(repr(value))])]

    def string(self, pattern: list[Item] | None) -> Symbols:
        avoided = "" if pattern is None else "".join(stop[0] for stop in self._stops)
        if pattern is None:
            pattern = free_of(self._stops) if self._stops else any_text()
        options = ([literal(q), pattern_rule(self.rules, pattern, quoted(q, avoided))] for q in "\"'")
        return [self.rules.choice(*options)]


class _Outermost(_Unquoted):
    """Spells only the object of arguments, and leaves what is nested in it to `inner`."""

    @cached_property
    def inner(self) -> _Nested:
        return _Nested(self, self.markup.plain(self.stops))


class _Keywords(_Outermost):
    def brackets(self, kind: str) -> Brackets:
        return Brackets(['"("'], ['","', self.space], ['")"'])

    def member(self, key: Symbols, nodes: list[Node]) -> Symbols:
        return [*key, '"="', self.inner.value(nodes)]


class _Tagged(_Outermost):
    style: Tagged

    @property
    def stops(self) -> tuple[str, ...]:
        """The parser also ends a value where its closer seems to have been forgotten."""
        style = self.style
        return style.closer, self.syntax.closer, style.padding and style.padding + style.before_key

    def brackets(self, kind: str) -> Brackets:
        return _UNENCLOSED

    def key(self, key: str) -> Symbols:
        self._check_key(key)
        for character, entity in self.style.entities:
            key = key.replace(character, entity)
        return [literal(key)]

    def member(self, key: Symbols, nodes: list[Node]) -> Symbols:
        style, spell, values = self.style, self.markup.spell, []
        for shape in self.shapes(nodes):
            stated = style.types.get("number" if shape.type == "integer" else shape.type, "")
            value = (self if shape.type == "string" else self.inner).shape(shape)
            values.append([*spell(style.after_key.replace("{type}", stated) + style.padding), value])
        ending = style.padding + style.closer + style.separator
        return [*spell(style.before_key), *key, self.rules.choice(*values), *spell(ending)]


class _Elements(_Unquoted):
    style: Elements

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.style.prefix + "<",)

    def brackets(self, kind: str) -> Brackets:
        return _UNENCLOSED

    def _element(self, tag: Symbols, value: Symbols) -> Symbols:
        prefix = self.markup.spell(self.style.prefix)
        return [*prefix, '"<"', *tag, '">"', *value, *prefix, '"</"', *tag, '">"']

    def member(self, key: Symbols, nodes: list[Node]) -> Symbols:
        return self._element(key, [self.value(nodes)])

    def item(self, value: Symbols) -> Symbols:
        return self._element([literal(self.style.item)], value)

    def other_member(self, shape: Shape) -> Symbols:
        """A grammar can't make the two tags of a free key agree, and if they differ the value is text."""
        typed = any(node.keywords for node in shape.member(None))
        if typed or shape.all("patternProperties") or shape.all("propertyNames"):
            raise Unenforceable(f"this model's calls can't be held to the keys that {shape.path} leaves open")
        return super().other_member(shape)


_NOTATIONS: dict[type, type[_Unquoted]] = {
    Keywords: _Keywords,
    BareKeys: _BareKeys,
    Tagged: _Tagged,
    Elements: _Elements,
}
