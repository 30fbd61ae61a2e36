"""The states outside calls: before, inside and after the reasoning."""

from dataclasses import replace

from parsers.family import Reasoning
from parsers.machine.call_heads import call_heads
from parsers.machine.table import ANSWER, CONTENT, REASONING, START, Rule, State, Table, Text
from parsers.syntax import CallSyntax


def text_states(reasoning: Reasoning | None, syntax: CallSyntax | None) -> Table:
    heads = call_heads(syntax) if syntax else {}
    content = State(Text.CONTENT, heads.get(CONTENT, ()))
    table = {ANSWER: State(Text.GAP, heads.get(ANSWER, ()), Rule((), CONTENT)), CONTENT: content}
    if reasoning is None:
        return table
    table[START] = State(Text.GAP, (Rule(reasoning.opener, REASONING),), Rule((), ANSWER))
    table[REASONING] = State(Text.REASONING, (Rule(reasoning.closer, ANSWER), *heads.get(REASONING, ())))
    for name, rules in reasoning.rules.items():
        state = table.get(name, content)
        table[name] = replace(state, rules=(*rules, *state.rules))
    return table
