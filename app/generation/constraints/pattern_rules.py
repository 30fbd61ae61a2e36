"""Patterns as rules, spelled in the alphabet of the text that they describe."""

from functools import lru_cache

from app.generation.constraints.automata import Item, State, automaton
from app.generation.constraints.characters import (
    EVERYTHING,
    RAW,
    Alphabet,
    character_class,
    is_wide,
    quoted,
)
from app.generation.constraints.patterns import is_run, parse
from app.generation.constraints.rules import (
    Rules,
    Symbol,
    Symbols,
    counts,
    literal,
)

# xgrammar counts a lone character class cheaply. In an automaton each count is a state.
_FEW = 16


def pattern_rule(rules: Rules, items: list[Item], alphabet: Alphabet) -> Symbol:
    """Takes in the closing quote, if there is one, because masks are then much cheaper."""
    key = repr(items), alphabet
    if key not in rules.made:
        rules.made[key] = rules.choice(_pieces(rules, items, alphabet))
    return rules.made[key]


def regex_rule(rules: Rules, pattern: str) -> Symbol:
    """For the few expressions of our own that many grammars share."""
    if pattern not in rules.made:
        rules.made[pattern] = _state_rules(rules, _shared(pattern), RAW, ())
    return rules.made[pattern]


@lru_cache(maxsize=256)
def _shared(pattern: str) -> tuple[State, ...]:
    return automaton(parse(pattern))


def _pieces(rules: Rules, items: list[Item], alphabet: Alphabet) -> Symbols:
    closer = [literal(alphabet.quote)] if alphabet.quote else []
    if alphabet == quoted('"') and len(items) == 1 and is_run(items[0]):
        least, most, [(_, characters)] = items[0][1]
        if most and characters == EVERYTHING:
            # xgrammar knows a bounded JSON string in exactly this form, and compiles it at no cost.
            return [r"[^\0-\x1f\"\\]" + counts(least, most), *closer]
    symbols, pending = [], []
    for item in items:
        least, most, body = item[1] if is_run(item) else (0, 0, [])
        if (most or least) <= _FEW or not (plain := alphabet.plain(body[0][1])):
            pending.append(item)
            continue
        # Counted characters are never escapes, since xgrammar would then try every token at every step.
        symbols += [_state_rules(rules, automaton(pending), alphabet, ())] if pending else []
        symbols.append(rules.counted(character_class(plain), least, most or least, is_wide(plain)))
        pending = [] if most else [("REPEAT", (0, None, body))]
    return [*symbols, _state_rules(rules, automaton(pending), alphabet, closer)]


def _state_rules(rules: Rules, states: tuple[State, ...], alphabet: Alphabet, closer: Symbols) -> Symbol:
    names = [rules.declare() for _ in states]
    for name, state in zip(names, states, strict=True):
        options = [closer] * state.accepts
        for ranges, target in state.moves:
            if plain := alphabet.plain(list(ranges)):
                rules.spend(wide_states=is_wide(plain))
                options.append([character_class(plain), names[target]])
            options += [[escape, names[target]] for escape in alphabet.escapes(list(ranges))]
        rules.define(name, options)
    return names[0]
