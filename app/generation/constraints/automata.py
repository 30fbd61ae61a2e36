"""Deterministic automata for patterns. As rules they are unambiguous, which keeps masks cheap.

xgrammar's own `Regex` rule can't do this job: in 0.2.9, `a{0,2}|a` matches "aaa".
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from app.generation.constraints.characters import Ranges, complement
from app.generation.constraints.rules import TooLarge, check_repeats

# ("SET", ranges), ("BRANCH", lists of items) or ("REPEAT", (least, most or None, items)).
Item: TypeAlias = tuple[str, Any]

MOST_STATES = 2000
_MOST_STEPS = 200_000
_END = 0


class State(NamedTuple):
    accepts: bool
    # The characters that lead to each next state, and its index.
    moves: tuple[tuple[tuple[tuple[int, int], ...], int], ...]


def automaton(items: list[Item]) -> tuple[State, ...]:
    """The first state is the start."""
    graph = _Graph()
    found = [graph.closure([graph.add(items, _END)])]
    index, states = {found[0]: 0}, []
    for nodes in found:
        moves = graph.moves(nodes)
        for target in moves:
            if index.setdefault(target, len(found)) == len(found):
                found.append(target)
        if len(found) > MOST_STATES:
            raise TooLarge
        states.append(State(_END in nodes, tuple((tuple(r), index[to]) for to, r in moves.items())))
    return tuple(states)


def matches(states: tuple[State, ...], text: str) -> bool:
    state = states[0]
    for code in map(ord, text):
        targets = [to for ranges, to in state.moves if any(low <= code <= high for low, high in ranges)]
        if not targets:
            return False
        state = states[targets[0]]
    return state.accepts


class _Graph:
    """A node reads one character and has one successor, or reads none and has several.

    It is built from the end, so equal endings are one node.
    """

    def __init__(self) -> None:
        self._nodes: list[tuple[tuple[tuple[int, int], ...] | None, tuple[int, ...]]] = [((), (_END,))]
        self._known: dict[object, int] = {}
        self._steps = 0

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise TooLarge

    def _node(self, ranges: Ranges | None, *successors: int) -> int:
        node = None if ranges is None else tuple(ranges), successors
        if self._known.setdefault(node, len(self._nodes)) == len(self._nodes):
            self._nodes.append(node)
        return self._known[node]

    def add(self, items: list[Item], then: int) -> int:
        self._spend(1 + len(items))
        for name, argument in reversed(items):
            if name == "SET":
                then = self._node(argument, then)
            elif name == "BRANCH":
                then = self._node(None, *(self.add(option, then) for option in argument))
            else:
                then = self._repeat(argument, then)
        return then

    def _repeat(self, repeat: tuple[int, int | None, list[Item]], then: int) -> int:
        (least, most, body), start = repeat, then
        check_repeats(least)
        if most is None:
            start = len(self._nodes)
            self._nodes.append((None, ()))
            self._nodes[start] = None, (self.add(body, start), then)
        for _ in range((most or 0) - least):
            start = self._node(None, self.add(body, start), then)
        for _ in range(least):
            start = self.add(body, start)
        return start

    def closure(self, nodes: Iterable[int]) -> frozenset[int]:
        """The nodes that read the next character."""
        waiting, seen = list(nodes), set()
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                ranges, successors = self._nodes[node]
                waiting += successors if ranges is None else ()
        self._spend(len(seen))
        return frozenset(node for node in seen if self._nodes[node][0] is not None)

    def moves(self, nodes: frozenset[int]) -> dict[frozenset[int], Ranges]:
        edges = [
            (*span, to) for ranges, (to,) in map(self._nodes.__getitem__, nodes) for span in ranges or ()
        ]
        cuts = sorted({cut for low, high, _ in edges for cut in (low, high + 1)})
        self._spend(len(edges) * len(cuts) // 8)
        moves = defaultdict(list)
        for start, end in pairwise(cuts):
            if targets := [to for low, high, to in edges if low <= start <= high]:
                moves[self.closure(targets)].append((start, end - 1))
        return {target: complement(complement(ranges)) for target, ranges in moves.items()}
