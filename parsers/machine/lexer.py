"""One state's markers, compiled for one vocabulary, and the tokens that can skip the machine in it.

Shortcuts. Most tokens are a word in the middle of reasoning, content or a string. No marker can begin in
them, and the machine would only hand their text on. That depends on the state and the token alone, so each
state keeps a table from such a token to the text of its event, and the parser looks there first. The machine
offers the table only while it holds nothing back, since a held text could make any token part of a marker.
This saves 3 us on a token of prose, 7% of its whole cost in the front-end (`benchmarks.parser_cost`).

Splits. In a quoted string, code is full of tokens whose last character is undecided: a backslash that begins
an escape, or a bracket that may end the call. The rest of such a token skips the machine too, and the parser
carries that one character over to the next token. The machine gives the same result however its text is cut,
so it need never see the character unless the next token needs lexing.
This saves 34% of the CPU time of a token in the benchmark's tool call.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from parsers.arguments.reader import Shortcut
from parsers.machine.markers import MORE, first_characters, unfinished, whole
from parsers.machine.scanner import Scanner
from parsers.machine.table import Rule, State, When

_compile = cache(re.compile)
# The characters that a split may carry over.
_CARRIED = "\\]})"


class Split(NamedTuple):
    """What becomes of a token, together with the character that was carried over to it."""

    text: str
    """The text of the event, which may be empty."""
    length: int
    """The token's length in the raw output."""
    carried: str
    """The last character, if it is undecided."""


class Shortcuts(dict[int, tuple[str, int] | None]):
    """For each token that needs no lexing, the text of its event and its length in the raw output."""

    def __missing__(self, token: int) -> tuple[str, int] | None:
        return None

    def split(self, carried: str, token: int) -> Split | None:
        return None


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

    def matches(self, text: str, at: int, *, quoted: bool) -> Iterator[tuple[Rule, re.Match[str]]]:
        for pattern, rule in self._rules:
            if (not quoted or rule.when is When.IN_STRING) and (found := pattern.match(text, at)):
                yield rule, found

    def shortcuts(self, shortcut: Shortcut, *, quoted: bool = False) -> Shortcuts:
        if shortcut not in self._shortcuts:
            self._shortcuts[shortcut] = _Shortcuts(self, shortcut, quoted=quoted)
        return self._shortcuts[shortcut]

    def text_of(self, token: int) -> str | None:
        return self._scanner.whole_text(token)

    def inert_length(self, text: str, *, quoted: bool) -> int:
        """How much of the text comes before the first place where a marker may begin."""
        at = 0
        while start := self.next_start(text, at):
            if any(self.matches(text + MORE, start.start(), quoted=quoted)):
                return start.start()
            at = start.end()
        return len(text)


class _Shortcuts(Shortcuts):
    """Filled as tokens are first seen, since a model uses little of its vocabulary in any one state."""

    def __init__(self, lexer: Lexer, shortcut: Shortcut, *, quoted: bool) -> None:
        self._lexer = lexer
        self._shortcut = shortcut
        self._quoted = quoted
        self._splits: dict[tuple[str, int], Split | None] = {}

    def __missing__(self, token: int) -> tuple[str, int] | None:
        entry = None
        text = self._lexer.text_of(token)
        is_inert = text and self._lexer.inert_length(text, quoted=self._quoted) == len(text)
        if text and is_inert and (result := self._shortcut(text)):
            entry = (result, len(text))
        self[token] = entry
        return entry

    def split(self, carried: str, token: int) -> Split | None:
        if not self._quoted:
            return None
        key = carried, token
        if key not in self._splits:
            self._splits[key] = self._split(carried, token)
        return self._splits[key]

    def _split(self, carried: str, token: int) -> Split | None:
        own = self._lexer.text_of(token)
        if not own:
            return None
        text = carried + own
        decided = self._lexer.inert_length(text, quoted=True)
        if decided == len(text) and (result := self._shortcut(text)):
            return Split(result, len(own), "")
        head, last = text[:-1], text[-1]
        if last not in _CARRIED or decided < len(head):
            return None
        result = self._shortcut(head) if head else ""
        if result is None:
            return None
        return Split(result, len(own), last)
