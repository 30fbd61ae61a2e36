"""Markers as chains of nodes, each of which takes one symbol.

A symbol is a byte of ordinary text, a token that is a marker, or a special token that the parser skips.
"""

import re
from dataclasses import dataclass, replace
from functools import cache

from parsers.machine.markers import Ahead, Capture, Either, Marker, Run
from parsers.machine.scanner import Scanner
from parsers.machine.table import Rule

SKIPPED = 256
# The symbol of a marker's token is its id plus this.
FIRST_TOKEN = 257
_WHITESPACE = frozenset(byte for byte in range(128) if chr(byte).isspace())


@dataclass(eq=False)
class PatternNode:
    symbols: frozenset[int]
    # What may come after the symbol, in the order of preference. A rule means that its marker is whole.
    following: "list[PatternNode | Rule]"


class Patterns:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        # Symbols that are in just the same of these sets are alike to every marker.
        self.symbol_sets: set[frozenset[int]] = set()

    def first_nodes(self, rule: Rule, *, look_ahead: bool) -> list[PatternNode]:
        """With `look_ahead`, what must follow the marker counts as part of it. Without, it is not checked."""
        chain = self._chain(rule.marker, [rule], look_ahead=look_ahead)
        return [node for node in chain if isinstance(node, PatternNode)]

    def _chain(
        self, marker: Marker, after: list[PatternNode | Rule], *, look_ahead: bool
    ) -> list[PatternNode | Rule]:
        """The ways to begin the marker, each linked so that it leads to `after`."""
        match marker:
            case str():
                return self._text(marker, after)
            case Run():
                return self._run(marker, after)
            case Capture(field="name", marker=Run() as run):
                return self._name(run, after)
            case Ahead() if not look_ahead:
                return after
            case Capture(marker=inner) | Ahead(marker=inner):
                return self._chain(inner, after, look_ahead=look_ahead)
            case Either():
                chains = [self._chain(option, after, look_ahead=look_ahead) for option in marker.options]
                return [first for chain in chains for first in chain]
            case tuple():
                for part in reversed(marker):
                    after = self._chain(part, after, look_ahead=look_ahead)
                return after
        return []  # The end of the output, which never comes while a token is being sampled.

    def _text(self, text: str, after: list[PatternNode | Rule]) -> list[PatternNode | Rule]:
        symbols: list[int] = []
        for part in self._scanner.split(text):
            if isinstance(part, int):
                symbols.append(FIRST_TOKEN + part)
            else:
                symbols += part.encode()
        for symbol in reversed(symbols):
            after = [self._node(frozenset({symbol}), after)]
        return after

    def _run(self, run: Run, after: list[PatternNode | Rule]) -> list[PatternNode | Rule]:
        """A run's limit is not counted, since that would take a state for each length."""
        node = self._node(_bytes_of(run.characters), after)
        # A run takes all that it can, so what follows it begins with something else.
        ended = [self._without(each, node.symbols) for each in after]
        if run.limit > 1:
            node.following = [node, *ended]
        if run.required:
            return [node]
        return [node, *ended]

    def _name(self, run: Run, after: list[PatternNode | Rule]) -> list[PatternNode | Rule]:
        """The machine takes a call for text if its name is only whitespace."""
        symbols = _bytes_of(run.characters)
        first = self._node(symbols - _WHITESPACE, self._run(replace(run, required=False), after))
        space = self._node(symbols & _WHITESPACE, [])
        space.following = [space, first]
        return [space, first]

    def _without(self, following: PatternNode | Rule, symbols: frozenset[int]) -> PatternNode | Rule:
        if isinstance(following, Rule) or following.symbols.isdisjoint(symbols):
            return following
        return self._node(following.symbols - symbols, following.following)

    def _node(self, symbols: frozenset[int], following: list[PatternNode | Rule]) -> PatternNode:
        self.symbol_sets.add(symbols)
        return PatternNode(symbols, following)


@cache
def _bytes_of(characters: str) -> frozenset[int]:
    """The bytes of a character class. All that lies beyond ASCII goes as a letter does."""
    matches = re.compile(characters).fullmatch
    found = {byte for byte in range(128) if matches(chr(byte))}
    if matches("é"):
        found.update(range(128, 256))
    return frozenset(found)
