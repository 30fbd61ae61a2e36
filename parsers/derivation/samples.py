"""Turns that a template wrote, and the test of whether a family reads them back."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from parsers.derivation.pieces import without_start
from parsers.derivation.probes import ANSWER, EMPTY, FIRST, SCHEMAS, THOUGHT, TYPED, ProbeCall, ProbeReply
from parsers.derivation.turns import TurnShape
from parsers.family import Family
from parsers.parser import Parser
from parsers.parser_events import Outcome
from parsers.vocabulary import SINGLE_BYTES


@dataclass(frozen=True)
class ReadBackCase:
    """`reply` is as much of a reply as the template wrote. The model wrote `output` after one of `tails`."""

    reply: ProbeReply
    tails: tuple[str, ...]
    output: str

    def is_read_by(self, family: Family, *, may_repair: bool) -> bool:
        for tail in self.tails:
            # A template's own calls are whole, so a family that needs repairs for them is the wrong one.
            parser = Parser(family, SINGLE_BYTES, prompt_tail=tail, tools=SCHEMAS, constrained=True)
            parsed = parser.parse(self.output.encode())
            if not all(call.outcome and call.outcome.is_runnable for call in parsed.calls):
                continue
            is_whole = all(call.outcome is Outcome.WHOLE for call in parsed.calls)
            calls = tuple(ProbeCall(call.name or "", json.loads(call.arguments)) for call in parsed.calls)
            read = ProbeReply(parsed.reasoning.strip(), parsed.content.strip(), calls)
            if read == self.reply and (may_repair or is_whole):
                return True
        return False


class ReadBackCases:
    def __init__(self, turns: TurnShape) -> None:
        self._turns = turns
        self.texts = self._of([ProbeReply(THOUGHT, ANSWER), ProbeReply(content=ANSWER)])
        self.simplest_calls: list[ReadBackCase] = []
        self.calls: list[ReadBackCase] = []
        if turns.calls:
            simplest = ProbeCall(FIRST.name, dict(list(FIRST.arguments.items())[:1]))
            self.simplest_calls = self._of([ProbeReply(THOUGHT, calls=(simplest,))])
            self.calls = self._of(ProbeReply(calls=calls) for calls in (turns.calls, (TYPED,), (EMPTY,)))

    def _of(self, replies: Iterable[ProbeReply]) -> list[ReadBackCase]:
        return [sample for sample in map(self._sample, replies) if sample]

    def _sample(self, reply: ProbeReply) -> ReadBackCase | None:
        turns = self._turns
        body = turns.body(reply)
        if reply.content not in body or any(call.name not in body for call in reply.calls):
            return None
        if reply.reasoning not in body:
            reply = ProbeReply("", reply.content, reply.calls)
        prefill = turns.prefill_of(body)
        if not prefill.strip():
            # A past turn may lack what a prompt would have written, so any prompt may have gone before it.
            return ReadBackCase(reply, tuple(turns.header + text for text in ("", *turns.prefills)), body)
        output = without_start(body, prefill)
        if output.strip() == reply.content:
            # After an opener, this is a template that expects the answer's text to hold the reasoning.
            return None
        return ReadBackCase(reply, (turns.header + prefill,), output)
