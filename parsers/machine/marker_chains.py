"""A table's markers as chains of nodes, along which `reasoning_automaton.py` steps symbol by symbol."""

import re
from dataclasses import dataclass, replace
from functools import cache

from parsers.machine.lexer import Scanner
from parsers.machine.markers import Ahead, Capture, Either, Marker, Run
from parsers.machine.table import Do, Rule

# The symbol of a special token that the parser skips. Those below it are bytes.
SKIPPED = 256
# The symbol of a marker's token is its id plus this.
FIRST_TOKEN = 257
_WHITESPACE = frozenset(byte for byte in range(128) if chr(byte).isspace())


@dataclass(eq=False)
class Node:
    """One step of a marker, which takes any one of `symbols`."""

    symbols: frozenset[int]
    # What may come after the symbol, in the order of preference. A rule means that its marker is whole.
    following: "list[Node | Rule]"
    # Whether its marker is the head of a call.
    in_head: bool


class MarkerChains:
    """Turns markers into chains of nodes, each of which takes one symbol."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        # Symbols that are in just the same of these sets are alike to every marker.
        self.symbol_sets: set[frozenset[int]] = set()
        self._in_head = False

    def first_nodes(self, rule: Rule, *, look_ahead: bool) -> list[Node]:
        """The nodes that can begin a rule's marker. Only with `look_ahead` is an `Ahead` checked."""
        self._in_head = Do.BEGIN_CALL in rule.do
        chain = self._chain(rule.marker, [rule], look_ahead=look_ahead)
        return [node for node in chain if isinstance(node, Node)]

    def _chain(self, marker: Marker, after: list[Node | Rule], *, look_ahead: bool) -> list[Node | Rule]:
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

    def _text(self, text: str, after: list[Node | Rule]) -> list[Node | Rule]:
        symbols: list[int] = []
        for part in self._scanner.split(text):
            if isinstance(part, int):
                symbols.append(FIRST_TOKEN + part)
            else:
                symbols += part.encode()
        for symbol in reversed(symbols):
            after = [self._node(frozenset({symbol}), after)]
        return after

    def _run(self, run: Run, after: list[Node | Rule]) -> list[Node | Rule]:
        """The ways to begin a run. Its limit is not counted, which would take a state for each length."""
        node = self._node(_bytes_of(run.characters), after)
        # A run takes all that it can, so what follows it begins with something else.
        ended = [self._without(each, node.symbols) for each in after]
        if run.limit > 1:
            node.following = [node, *ended]
        if run.required:
            return [node]
        return [node, *ended]

    def _name(self, run: Run, after: list[Node | Rule]) -> list[Node | Rule]:
        """The ways to begin a call's name. The machine takes a call for text if that is only whitespace."""
        symbols = _bytes_of(run.characters)
        first = self._node(symbols - _WHITESPACE, self._run(replace(run, required=False), after))
        space = self._node(symbols & _WHITESPACE, [])
        space.following = [space, first]
        return [space, first]

    def _without(self, following: Node | Rule, symbols: frozenset[int]) -> Node | Rule:
        if isinstance(following, Rule) or following.symbols.isdisjoint(symbols):
            return following
        return self._node(following.symbols - symbols, following.following)

    def _node(self, symbols: frozenset[int], following: list[Node | Rule]) -> Node:
        self.symbol_sets.add(symbols)
        return Node(symbols, following, self._in_head)


@cache
def _bytes_of(characters: str) -> frozenset[int]:
    """The bytes of a character class. All that lies beyond ASCII goes as a letter does."""
    matches = re.compile(characters).fullmatch
    found = {byte for byte in range(128) if matches(chr(byte))}
    if matches("é"):
        found.update(range(128, 256))
    return frozenset(found)
