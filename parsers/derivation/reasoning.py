"""Turns a derived shape into the rules that read it."""

from parsers.derivation.body import BodyShape
from parsers.derivation.pieces import closer_of, markers, starts_with, without_end
from parsers.derivation.probes import ANSWER, ProbeReply
from parsers.derivation.turns import TurnShape
from parsers.family import Reasoning
from parsers.machine import table
from parsers.machine.markers import END, GAP, Marker, loose
from parsers.machine.table import CONTENT, REASONING, START, Rule


def reasoning_of(shape: BodyShape, turns: TurnShape) -> Reasoning:
    if shape.has_messages:
        return _messages(shape, turns)
    rules: dict[str, list[Rule]] = {START: [], REASONING: [], table.ANSWER: [], CONTENT: []}
    if shape.opener != shape.opener.strip():
        rules[START].append(Rule(shape.opener.strip(), REASONING))
    if "\n" in shape.closer:
        rules[REASONING].append(Rule(_marker(shape.closer), table.ANSWER))
    past = turns.body(ProbeReply(content=ANSWER))
    left_to_choose = shape.opener not in turns.header and not all(map(str.strip, turns.prefills))
    if left_to_choose and starts_with(past, shape.closer):
        # The model skips its reasoning with a lone closer.
        rules[START].append(Rule(_marker(shape.closer), table.ANSWER))
    rules[table.ANSWER] += [Rule(_marker(opener), table.ANSWER) for opener in shape.answer_openers]
    if shape.answer_closer:
        endings = [Rule(_marker(shape.answer_closer), table.ANSWER), *_written_ending(turns)]
        rules[table.ANSWER] += endings
        rules[CONTENT] += endings
    # A prefill may also lead straight to the answer, or open a block of another name.
    others = [text.strip() for text in turns.prefills if shape.opener.strip() not in text]
    others = [text for text in others if text and shape.closer not in text]
    answer_openers = [text for text in others if starts_with(past, text) or text in shape.closer]
    other_openers = [text for text in others if text not in answer_openers and closer_of(text)]
    rules[REASONING] += [Rule(closer_of(opener), table.ANSWER) for opener in other_openers]
    return Reasoning(
        shape.opener,
        shape.closer,
        answer_openers=tuple(answer_openers),
        rules={state: tuple(found) for state, found in rules.items() if found},
        other_openers=tuple(other_openers),
    )


def _written_ending(turns: TurnShape) -> list[Rule]:
    """The last marker of an ending stops the model, which writes the rest."""
    ending = without_end(turns.ending, turns.header)
    written = without_end(ending, "".join(markers(ending)[-1:]))
    if not written.strip():
        return []
    return [Rule((_marker(written), GAP, END), table.ANSWER)]


def _messages(shape: BodyShape, turns: TurnShape) -> Reasoning:
    """A message ends with a marker, and the next begins with the header and says what it holds."""
    boundary = [text for text in (without_end(shape.closer, turns.header), turns.header) if text.strip()]
    ends = tuple(Rule(_marker(text), START) for text in boundary)
    begins = (
        Rule(_marker(shape.opener), REASONING),
        *(Rule(_marker(opener), CONTENT) for opener in shape.answer_openers),
    )
    closer = shape.closer + "".join(shape.answer_openers[:1])
    return Reasoning(
        shape.opener,
        closer,
        answer_openers=shape.answer_openers,
        rules={START: (*ends, *begins), REASONING: ends, table.ANSWER: (*ends, *begins), CONTENT: ends},
    )


def _marker(text: str) -> Marker:
    if "\n" in text.strip():
        return loose(text)
    return text.strip()
