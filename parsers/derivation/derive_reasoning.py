"""Derives how a model writes its reasoning and its answer.

A template that keeps only part of a past answer's text expects its model to write more: blocks of reasoning
before the answer, a marker that leads to it, or a pair of tags around it.
"""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from parsers.derivation.input_format import ANSWER, THOUGHT
from parsers.derivation.sample_turns import FIRST, SampleRenderer, SampleReply, TurnLayout
from parsers.derivation.text_pieces import (
    MARKER,
    are_pair,
    closer_of,
    first_piece,
    is_marker,
    markers,
    opener_of,
    pattern,
    pieces,
    shared_start,
    starts_with,
    without_end,
    without_start,
)
from parsers.family import Family, Reasoning, Switch, Thinking
from parsers.machine import table
from parsers.machine.markers import END, GAP, WORD, Ahead, Either, Marker, literals, loose, maybe
from parsers.machine.table import CONTENT, REASONING, START, Rule
from parsers.parser import read_tail
from parsers.parser_events import Start

_MAX_MARKERS = 64
# From the least thinking to the most.
_ORDER = (Start.CLOSED, Start.UNDECIDED, Start.OPEN)


class AnswerCuts(NamedTuple):
    """The markers at which a template cuts the text of a past answer."""

    # The markers up to which a past answer is dropped.
    leads: tuple[str, ...] = ()
    # Those of them that open the answer, each with its closer.
    wrappers: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class BodyLayout:
    """The markup in a turn's body: `opener REASONING closer answer_opener ANSWER answer_closer CALLS`.

    Some models write each of the three as a message of its own. Their closer then holds the turn's header.
    """

    opener: str
    closer: str
    answer_openers: tuple[str, ...] = ()
    answer_closer: str = ""
    has_messages: bool = False

    def strip(self, text: str) -> str:
        """Takes an empty block and an empty answer off the start of a text."""
        for mark in (self.opener, self.closer, *self.answer_openers, self.answer_closer, self.closer):
            text = without_start(text, mark)
        return text


def derive_body(layout: TurnLayout, cuts: AnswerCuts) -> BodyLayout | None:
    """The markup around reasoning and the answer, or None if the template shows no reasoning block."""
    block = _written_block(layout) or _prefilled_block(layout) or _removed_block(layout, cuts)
    if block is None or not block.opener.strip() or not block.closer.strip():
        return None
    block = replace(block, opener=_trimmed(block.opener), closer=block.closer.strip())
    replies = [SampleReply(THOUGHT, ANSWER), SampleReply(content=ANSWER)]
    if layout.calls:
        replies.append(SampleReply(content=ANSWER, calls=(FIRST,)))
    openers: dict[str, None] = {}
    for body in map(layout.body, replies):
        lead, found, _ = body.partition(ANSWER)
        lead = lead.rpartition(THOUGHT)[2]
        # Text beside calls may stand after them, or where reasoning does.
        if found and FIRST.name not in lead and lead.strip() != block.opener.strip():
            openers[_trimmed(block.strip(lead))] = None
    answer_openers = tuple(text for text in openers if text.strip())
    return replace(block, answer_openers=answer_openers, answer_closer=_answer_closer(layout, answer_openers))


def _trimmed(text: str) -> str:
    """Strip a marker, but keep a space before a word, which is part of that word's token."""
    if re.match(r" \w", text):
        return text.rstrip()
    return text.strip()


def _answer_closer(layout: TurnLayout, answer_openers: tuple[str, ...]) -> str:
    closer = layout.body(SampleReply(content=ANSWER)).partition(ANSWER)[2].strip()
    # With no calls to compare it with, all that follows an answer was taken for the ending.
    for opener in answer_openers:
        if not closer and starts_with(layout.ending, closer_of(opener)):
            closer = closer_of(opener)
    return closer


def _written_block(layout: TurnLayout) -> BodyLayout | None:
    """The block around past reasoning. Its closer is what follows it both before an answer and a call."""
    answered = layout.body(SampleReply(THOUGHT, ANSWER))
    called = layout.body(SampleReply(THOUGHT, calls=layout.calls[:1])) if layout.calls else ""
    bodies = [body for body in (answered, called) if THOUGHT in body]
    if not bodies:
        return None
    opener = bodies[0].partition(THOUGHT)[0]
    follows = [re.split(f"{ANSWER}|{FIRST.name}", body.partition(THOUGHT)[2])[0] for body in bodies]
    if next_message := re.search(pattern(layout.header) or "(?!)", follows[0]):
        return BodyLayout(opener, follows[0][: next_message.end()], has_messages=True)
    closer = shared_start(follows[0], follows[-1])
    # With one rendering there is nothing to compare. The first marker has to do, if it is one.
    if len(bodies) == 1 and is_marker(first_piece(closer)):
        closer = first_piece(closer)
    if not opener.strip():
        opener = _opener_in_prompt(layout, closer)
    return BodyLayout(opener, closer)


def _opener_in_prompt(layout: TurnLayout, closer: str) -> str:
    """The opener of a block whose past turns have none: a prefill, or else the end of the header."""
    for prefill in layout.prefills:
        if prefill.strip() and not shared_start(prefill, closer):
            return prefill
    # An opener such as `<|open|>think<|sep|>` has as many markers as its closer.
    found = [piece for piece in pieces(layout.header) if is_marker(piece[0])]
    count = max(len(markers(closer)), 1)
    if len(found) < count:
        return ""
    return layout.header[found[-count].start() :]


def _prefilled_block(layout: TurnLayout) -> BodyLayout | None:
    """The block that prompts open, or close to turn thinking off, where past reasoning isn't written."""
    prefills = [text.strip() for text in layout.prefills]
    past = layout.body(SampleReply(content=ANSWER)).partition(ANSWER)[0].strip()
    before_question = layout.renderer.earlier_turn(SampleReply(content=ANSWER)).partition(ANSWER)[2]
    for text in (*prefills, past):
        found = markers(text)
        if len(found) != 2 or not (text.startswith(found[0]) and text.endswith(found[1])):
            continue
        if closer_of(found[0]) == found[1] and found[0] not in before_question:
            return BodyLayout(found[0], found[1])
        if text in prefills and len(set(prefills)) > 1:
            return BodyLayout(without_end(text, found[1]), found[1])
    # Past answers begin with a lone closer.
    if is_marker(past) and (opener_of(past) or (past in prefills and len(set(prefills)) > 1)):
        return _with_opener(layout, past)
    return None


def _removed_block(layout: TurnLayout, cuts: AnswerCuts) -> BodyLayout | None:
    """The block whose closer the template cuts a past answer at, or else one that a prefill opens."""
    if closers := [lead for lead in cuts.leads if lead not in dict(cuts.wrappers)]:
        return _with_opener(layout, next(filter(opener_of, closers), closers[0]))
    # The last resort is a prefill that is an opening tag.
    for prefill in layout.prefills:
        if closer := closer_of(prefill.strip()):
            return BodyLayout(prefill, closer)
    return None


def _with_opener(layout: TurnLayout, closer: str) -> BodyLayout:
    if opener := opener_of(closer):
        return BodyLayout(opener, closer)
    # The header's last marker is an opener only where a prompt closes the block straight after it.
    if any(prefill.strip() for prefill in layout.prefills):
        return BodyLayout(_opener_in_prompt(layout, closer), closer)
    return BodyLayout("", closer)


def reasoning_of(body_layout: BodyLayout, layout: TurnLayout) -> Reasoning:
    """The declaration by which a parser reads a body with this markup."""
    if body_layout.has_messages:
        return _messages(body_layout, layout)
    rules: dict[str, list[Rule]] = {START: [], REASONING: [], table.ANSWER: [], CONTENT: []}
    if body_layout.opener != body_layout.opener.strip():
        rules[START].append(Rule(body_layout.opener.strip(), REASONING))
    if "\n" in body_layout.closer:
        rules[REASONING].append(Rule(_marker(body_layout.closer), table.ANSWER))
    past = layout.body(SampleReply(content=ANSWER))
    left_to_choose = body_layout.opener not in layout.header and not all(map(str.strip, layout.prefills))
    if left_to_choose and starts_with(past, body_layout.closer):
        # The model skips its reasoning with a lone closer.
        rules[START].append(Rule(_marker(body_layout.closer), table.ANSWER))
    rules[table.ANSWER] += [Rule(_marker(opener), table.ANSWER) for opener in body_layout.answer_openers]
    if body_layout.answer_closer:
        endings = [Rule(_marker(body_layout.answer_closer), table.ANSWER), *_written_ending(layout)]
        rules[table.ANSWER] += endings
        rules[CONTENT] += endings
    # A prefill may also lead straight to the answer, or open a block of another name.
    others = [text.strip() for text in layout.prefills if body_layout.opener.strip() not in text]
    others = [text for text in others if text and body_layout.closer not in text]
    answer_openers = [text for text in others if starts_with(past, text) or text in body_layout.closer]
    other_openers = [text for text in others if text not in answer_openers and closer_of(text)]
    rules[REASONING] += [Rule(closer_of(opener), table.ANSWER) for opener in other_openers]
    return Reasoning(
        body_layout.opener,
        body_layout.closer,
        answer_openers=tuple(answer_openers),
        rules={state: tuple(found) for state, found in rules.items() if found},
        other_openers=tuple(other_openers),
    )


def _written_ending(layout: TurnLayout) -> list[Rule]:
    """A rule for the part of the ending that the model writes. Its last marker stops the model."""
    ending = without_end(layout.ending, layout.header)
    written = without_end(ending, "".join(markers(ending)[-1:]))
    if not written.strip():
        return []
    return [Rule((_marker(written), GAP, END), table.ANSWER)]


def _messages(body_layout: BodyLayout, layout: TurnLayout) -> Reasoning:
    """The reasoning of a model that writes messages, each ended by a marker and begun by the header."""
    boundary = [
        text for text in (without_end(body_layout.closer, layout.header), layout.header) if text.strip()
    ]
    ends = tuple(Rule(_marker(text), START) for text in boundary)
    begins = (
        Rule(_marker(body_layout.opener), REASONING),
        *(Rule(_marker(opener), CONTENT) for opener in body_layout.answer_openers),
    )
    closer = body_layout.closer + "".join(body_layout.answer_openers[:1])
    return Reasoning(
        body_layout.opener,
        closer,
        answer_openers=body_layout.answer_openers,
        rules={START: (*ends, *begins), REASONING: ends, table.ANSWER: (*ends, *begins), CONTENT: ends},
    )


def _marker(text: str) -> Marker:
    if "\n" in text.strip():
        return loose(text)
    return text.strip()


def find_answer_cuts(renderer: SampleRenderer) -> AnswerCuts:
    """Try which of the template's markers make it drop a part of a past answer."""
    candidates = list(dict.fromkeys(found[0] for found in MARKER.finditer(renderer.template.source)))
    del candidates[_MAX_MARKERS:]

    def keeps_only_answer(*texts: str) -> bool:
        turn = renderer.earlier_turn(SampleReply(content="\n".join(texts)))
        return ANSWER in turn and THOUGHT not in turn

    # Most templates cut nothing, which one rendering shows.
    if THOUGHT in renderer.earlier_turn(SampleReply(content="\n".join([THOUGHT, *candidates * 2, ANSWER]))):
        return AnswerCuts()
    wrappers = [
        (opener, closer)
        for at, opener in enumerate(candidates)
        for closer in candidates
        if are_pair(opener, closer) and (closer == closer_of(opener) or closer in candidates[at:])
        if keeps_only_answer(THOUGHT, opener, ANSWER, closer, THOUGHT)
    ]
    leads = [marker for marker in candidates if keeps_only_answer(THOUGHT, marker, ANSWER)]
    return AnswerCuts(tuple(dict.fromkeys([*leads, *(opener for opener, _ in wrappers)])), tuple(wrappers))


def with_wrappers(family: Family, cuts: AnswerCuts, layout: TurnLayout) -> Reasoning | None:
    """The family's reasoning, with rules for the cuts that it doesn't know."""
    reasoning = family.reasoning
    if reasoning is None or not cuts.leads:
        return reasoning
    markers = tuple(rule.marker for rules in reasoning.rules.values() for rule in rules)
    known = " ".join([reasoning.opener, reasoning.closer, *literals(markers), layout.header, layout.ending])
    leads = [Rule((lead, maybe("\n")), table.ANSWER) for lead in cuts.leads if lead not in known]
    later_leads = [Rule((GAP, rule.marker), table.ANSWER) for rule in leads]
    # An answer may quote its closer, so that counts only where the answer ends.
    followers: list[Marker] = [END, *map(Ahead, family.calls.openers if family.calls else ())]
    closers = [closer for _, closer in cuts.wrappers if closer not in known]
    endings = [Rule((GAP, closer, GAP, each), table.ANSWER) for closer in closers for each in followers]
    block = layout.default_prefill.strip()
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


def _ends_of_block(block: str, reasoning: Reasoning, cuts: AnswerCuts) -> list[Rule]:
    """The rules that end a block which prompts open. The reasoning may go on in the usual block."""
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


def derive_thinking(layout: TurnLayout, reasoning: Reasoning | None) -> Thinking:
    """The switches for thinking: the one that changes the generation prompt, and the usual ones.

    Those stay, since one that changes only the system prompt doesn't show here.
    """
    usual = Thinking()
    if reasoning is None:
        return usual
    header = layout.header_before(reasoning)
    unset = _ORDER.index(read_tail(layout.header + layout.default_prefill, reasoning, header).start)
    levels: dict[str, list[tuple[object, int]]] = {}
    for (variable, value), prefill in layout.settings:
        opening = read_tail(layout.header + prefill, reasoning, header)
        if not opening.continued:
            levels.setdefault(variable, []).append((value, _ORDER.index(opening.start)))
    switches = [switch for variable in levels if (switch := _switch(variable, levels[variable], unset))]
    if not switches or any(switch in usual.switches for switch in switches):
        return usual
    # Other variables may overrule the switch in special cases. The template mentions those less.
    found = max(switches, key=lambda switch: layout.renderer.template.source.count(switch.variable))
    return Thinking((found, *(switch for switch in usual.switches if switch.variable != found.variable)))


def _switch(variable: str, levels: list[tuple[object, int]], unset: int) -> Switch | None:
    """The variable as a switch, if its values leave the reply at different levels of `_ORDER`."""
    booleans = [(value, level) for value, level in levels if isinstance(value, bool)]
    words = [(value, level) for value, level in levels if not isinstance(value, bool)]
    # A template may name only one of its two values. The other is then to leave the variable unset.
    for values in (booleans, words, [*words, (None, unset)]):
        if len({level for _, level in values}) > 1:
            on, _ = max(values, key=lambda each: each[1])
            off, _ = min(values, key=lambda each: each[1])
            return Switch(variable, on, off)
    return None
