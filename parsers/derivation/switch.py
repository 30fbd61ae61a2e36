"""Derives the variable that turns thinking on and off, from where each value leaves the prompt."""

from parsers.derivation.turns import TurnShape
from parsers.family import Reasoning, Switch, Thinking
from parsers.parser import read_tail
from parsers.parser_events import Start

# From the least thinking to the most.
_ORDER = (Start.CLOSED, Start.UNDECIDED, Start.OPEN)


def derive_thinking(turns: TurnShape, reasoning: Reasoning | None) -> Thinking:
    """The usual switches stay, since one that changes only the system prompt doesn't show here."""
    usual = Thinking()
    if reasoning is None:
        return usual
    header = turns.header_before(reasoning)
    unset = _ORDER.index(read_tail(turns.header + turns.default_prefill, reasoning, header).start)
    levels: dict[str, list[tuple[object, int]]] = {}
    for (variable, value), prefill in turns.settings:
        opening = read_tail(turns.header + prefill, reasoning, header)
        if not opening.continued:
            levels.setdefault(variable, []).append((value, _ORDER.index(opening.start)))
    switches = [switch for variable in levels if (switch := _switch(variable, levels[variable], unset))]
    if not switches or any(switch in usual.switches for switch in switches):
        return usual
    # Other variables may overrule the switch in special cases. The template mentions those less.
    found = max(switches, key=lambda switch: turns.probes.template.source.count(switch.variable))
    return Thinking((found, *(switch for switch in usual.switches if switch.variable != found.variable)))


def _switch(variable: str, levels: list[tuple[object, int]], unset: int) -> Switch | None:
    booleans = [(value, level) for value, level in levels if isinstance(value, bool)]
    words = [(value, level) for value, level in levels if not isinstance(value, bool)]
    # A template may name only one of its two values. The other is then to leave the variable unset.
    for values in (booleans, words, [*words, (None, unset)]):
        if len({level for _, level in values}) > 1:
            on, _ = max(values, key=lambda each: each[1])
            off, _ = min(values, key=lambda each: each[1])
            return Switch(variable, on, off)
    return None
