"""Writes a regular language as one of llguidance's terminals."""

from collections.abc import Sequence

from app.grammar.inputs.languages import (
    EVERY_TEXT,
    Characters,
    Complement,
    Concatenation,
    Intersection,
    Language,
    Repetition,
    Union,
)
from app.grammar.rules import NO_TEXT, Rules, Symbol, TooLarge, counts, matches_something

# The most characters and classes in a terminal, once those in it are written out, as llguidance will do.
_MAX_SIZE = 200_000


class NotRegular(Exception):
    """A language can't be one terminal, since it nests in itself."""


class Terminal:
    """Adds a terminal for each part of a language. `name` is that of the whole."""

    def __init__(self, rules: Rules, language: Language) -> None:
        self._rules = rules
        self._names: dict[Language, Symbol] = {}
        self._sizes: dict[Language, int] = {}
        self._expressions: dict[Symbol, str] = {}
        self.name = self._terminal(language)

    def matches_something(self, expression: str) -> bool:
        """Whether an expression matches any text. It is this terminal's name, or says more about it."""
        is_plain = not any(" & " in each for each in (expression, *self._expressions.values()))
        definitions = [f"{name}: {each}" for name, each in self._expressions.items()]
        return is_plain or matches_something("\n".join([expression, *definitions]))

    def _terminal(self, language: Language) -> Symbol:
        if language not in self._names:
            expression = self._expression(language)
            name = self._names[language] = self._rules.terminal(expression)
            self._expressions[name] = expression
        return self._names[language]

    def _expression(self, language: Language) -> str:
        match language:
            case Characters(listed, others):
                return f"/{language.regex}/u" if listed or others else NO_TEXT
            case Concatenation(parts):
                return " ".join(self._parts(language, parts)) or '""'
            case Union(options):
                return " | ".join(self._parts(language, options)) or NO_TEXT
            case Intersection(terms):
                return " & ".join(self._parts(language, terms))
            case Repetition(_, _, 0):
                return '""'
            case Repetition(body, min_count, max_count):
                return self._parts(language, [body])[0] + counts(min_count, max_count)
            case Complement(body):
                return " & ~".join(self._parts(language, [EVERY_TEXT, body]))
        raise NotRegular

    def _parts(self, whole: Language, parts: Sequence[Language]) -> list[Symbol]:
        names = list(map(self._terminal, parts))
        self._sizes[whole] = sum(self._sizes.get(part, 1) for part in parts)
        if self._sizes[whole] > _MAX_SIZE:
            raise TooLarge
        return names
