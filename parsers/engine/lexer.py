"""A table of states, compiled for one vocabulary."""

import re
from collections.abc import Iterator
from functools import cache
from typing import TypeAlias

from parsers.arguments.reader import Shortcut
from parsers.engine.markers import MORE, first_characters, unfinished, whole
from parsers.engine.scanner import Scanner
from parsers.engine.table import Rule, State

# For each token that needs no lexing, the text of its event and its length in the raw output.
Shortcuts: TypeAlias = dict[int, tuple[str, int] | None]

_compile = cache(re.compile)


class Lexer:
    """Finds the markers of one state. A match that takes in `MORE` is not decided yet."""

    def __init__(self, name: str, state: State, scanner: Scanner) -> None:
        self.name = name
        self.text = state.text
        self.otherwise = state.otherwise
        self._scanner = scanner
        self._rules = [
            (_compile(f"{unfinished(rule.marker, scanner.spell)}|{whole(rule.marker, scanner.spell)}"), rule)
            for rule in state.rules
        ]
        starts = [first for rule in state.rules for first in first_characters(rule.marker, scanner.spell)[0]]
        self.next_start = _compile("|".join(sorted(set(starts))) or "(?!)").search
        self._shortcuts: dict[Shortcut, Shortcuts] = {}

    def matches(self, text: str, at: int) -> Iterator[tuple[Rule, re.Match[str]]]:
        for pattern, rule in self._rules:
            if found := pattern.match(text, at):
                yield rule, found

    def shortcuts(self, shortcut: Shortcut, quoted: bool = False) -> Shortcuts:
        if shortcut not in self._shortcuts:
            self._shortcuts[shortcut] = _Shortcuts(self, shortcut, quoted)
        return self._shortcuts[shortcut]

    def inert_text(self, token: int, quoted: bool) -> str | None:
        """The token's text, if no marker can begin in it."""
        text = self._scanner.whole_text(token)
        if not text or quoted:
            return text
        at = 0
        while start := self.next_start(text, at):
            if any(self.matches(text + MORE, start.start())):
                return None
            at = start.end()
        return text


class _Shortcuts(Shortcuts):
    """Filled as tokens are first seen, since a model uses little of its vocabulary in any one state."""

    def __init__(self, lexer: Lexer, shortcut: Shortcut, quoted: bool) -> None:
        self._lexer = lexer
        self._shortcut = shortcut
        self._quoted = quoted

    def __missing__(self, token: int) -> tuple[str, int] | None:
        text = self._lexer.inert_text(token, self._quoted)
        result = self._shortcut(text) if text else None
        entry = self[token] = (result, len(text)) if text and result else None
        return entry
