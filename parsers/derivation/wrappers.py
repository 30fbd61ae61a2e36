"""Derives the markup that a template shows only by cutting it off past answers.

A template that keeps only part of a past answer's text expects its model to write more: blocks of reasoning
before the answer, a marker that leads to it, or a pair of tags around it.
"""

from dataclasses import replace
from typing import NamedTuple

from parsers.derivation.pieces import MARKER, are_pair, closer_of
from parsers.derivation.probes import ANSWER, THOUGHT, ProbeReply, Probes
from parsers.derivation.turns import TurnShape
from parsers.family import Family, Reasoning
from parsers.machine import table
from parsers.machine.markers import END, GAP, WORD, Ahead, Either, Marker, literals, maybe
from parsers.machine.table import CONTENT, REASONING, Rule

_MAX_MARKERS = 64


class Cuts(NamedTuple):
    # The markers up to which a past answer is dropped.
    leads: tuple[str, ...] = ()
    # Those of them that open the answer, each with its closer.
    wrappers: tuple[tuple[str, str], ...] = ()


def find_cuts(probes: Probes) -> Cuts:
    candidates = list(dict.fromkeys(found[0] for found in MARKER.finditer(probes.template.source)))
    del candidates[_MAX_MARKERS:]

    def keeps_only_answer(*texts: str) -> bool:
        turn = probes.earlier_turn(ProbeReply(content="\n".join(texts)))
        return ANSWER in turn and THOUGHT not in turn

    # Most templates cut nothing, which one rendering shows.
    if THOUGHT in probes.earlier_turn(ProbeReply(content="\n".join([THOUGHT, *candidates * 2, ANSWER]))):
        return Cuts()
    wrappers = [
        (opener, closer)
        for at, opener in enumerate(candidates)
        for closer in candidates
        if are_pair(opener, closer) and (closer == closer_of(opener) or closer in candidates[at:])
        if keeps_only_answer(THOUGHT, opener, ANSWER, closer, THOUGHT)
    ]
    leads = [marker for marker in candidates if keeps_only_answer(THOUGHT, marker, ANSWER)]
    return Cuts(tuple(dict.fromkeys([*leads, *(opener for opener, _ in wrappers)])), tuple(wrappers))


def with_wrappers(family: Family, cuts: Cuts, turns: TurnShape) -> Reasoning | None:
    """The family's reasoning, with rules for the cuts that it doesn't know."""
    reasoning = family.reasoning
    if reasoning is None or not cuts.leads:
        return reasoning
    markers = tuple(rule.marker for rules in reasoning.rules.values() for rule in rules)
    known = " ".join([reasoning.opener, reasoning.closer, *literals(markers), turns.header, turns.ending])
    leads = [Rule((lead, maybe("\n")), table.ANSWER) for lead in cuts.leads if lead not in known]
    later_leads = [Rule((GAP, rule.marker), table.ANSWER) for rule in leads]
    # An answer may quote its closer, so that counts only where the answer ends.
    followers: list[Marker] = [END, *map(Ahead, family.calls.openers if family.calls else ())]
    closers = [closer for _, closer in cuts.wrappers if closer not in known]
    endings = [Rule((GAP, closer, GAP, each), table.ANSWER) for closer in closers for each in followers]
    block = turns.default_prefill.strip()
    block_ends = [] if block in cuts.leads else _ends_of_block(block, reasoning, cuts)
    added = {REASONING: [*block_ends, *leads], table.ANSWER: [*later_leads, *endings], CONTENT: endings}
    if not any(added.values()):
        return reasoning
    rules = dict(reasoning.rules)
    rules |= {
        state: tuple(dict.fromkeys([*new, *rules.get(state, ())])) for state, new in added.items() if new
    }
    if block_ends and block not in (reasoning.opener.strip(), *reasoning.other_openers):
        reasoning = replace(reasoning, other_openers=(*reasoning.other_openers, block))
    return replace(reasoning, rules=rules)


def _ends_of_block(block: str, reasoning: Reasoning, cuts: Cuts) -> list[Rule]:
    """For a block that prompts open, if it isn't the usual one. The reasoning may go on in that one."""
    closer, opener = closer_of(block), reasoning.opener.strip()
    if not closer or are_pair(block, reasoning.closer.strip()):
        return []
    if block == opener:
        return [Rule(closer, table.ANSWER)]
    # A model may say that it goes on, with a tag that no template has to know. Most likely it is the opposite
    # of one that leads to the answer, and a grammar can allow only a tag that it can spell.
    opposites = [lead.replace("off", "on") for lead in cuts.leads if "off" in lead]
    any_tag = maybe(Either(*opposites, (block[0], WORD, block[-1])), GAP)
    return [Rule((closer, GAP, any_tag, opener), REASONING), Rule(closer, table.ANSWER)]
