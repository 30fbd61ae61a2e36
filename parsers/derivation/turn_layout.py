"""Finds where the model's own text begins and ends in a rendered turn."""

import re

from parsers.derivation.input_format import ANSWER, THOUGHT, SampleCall
from parsers.derivation.pieces import (
    first_piece,
    is_marker,
    markers,
    pattern,
    pieces,
    shared_end,
    shared_start,
    starts_with,
    without_start,
)
from parsers.derivation.sample_conversations import FIRST, SECOND, SampleRenderer, SampleReply, Setting
from parsers.family import Reasoning


class TurnLayout:
    """A turn is `header BODY ending`. A generation prompt is `header PREFILL`, and starts the body.

    The header is what generation prompts and past turns all begin with. Where they all open a reasoning
    block, it takes in the opener too. The ending is most often what an answer and calls both end with.
    """

    def __init__(self, renderer: SampleRenderer) -> None:
        self.renderer = renderer
        self._prompt = renderer.prompt()
        prompts = [(each, renderer.prompt({each.variable: each.value})) for each in renderer.settings]
        self.header = self._find_header([prompt for _, prompt in prompts])
        self.default_prefill = self._after_header(self._prompt)
        self.settings: list[tuple[Setting, str]] = [
            (setting, self._after_header(prompt))
            for setting, prompt in prompts
            if prompt and re.search(pattern(self.header), prompt)
        ]
        self.prefills = list(dict.fromkeys([self.default_prefill, *(text for _, text in self.settings)]))
        # As many calls as the template writes in one turn.
        self.calls: tuple[SampleCall, ...] = ()
        if renderer.writes_calls:
            self.calls = (FIRST, SECOND)
            if SECOND.name not in renderer.turn(SampleReply(calls=self.calls)):
                self.calls = (FIRST,)
        self.ending, self.ending_of_calls = self._find_endings()

    def body(self, reply: SampleReply) -> str:
        text = self._after_header(self.renderer.turn(reply))
        words = [reply.reasoning, reply.content, *(call.name for call in reply.calls)]
        last_word = max(text.rfind(word) if word else 0 for word in words)
        ending = self.ending
        if reply.calls:
            ending = self.ending_of_calls
        if ending and (found := re.compile(pattern(ending)).search(text, max(last_word, 0))):
            return text[: found.start()].rstrip()
        return text.rstrip()

    def prefill_of(self, body: str) -> str:
        """The longest prefill that a body begins with."""
        fitting = [prefill for prefill in self.prefills if starts_with(body, prefill)]
        return max(fitting, key=len, default="")

    def header_before(self, reasoning: Reasoning | None) -> str:
        """The header as a parser needs it: all of the generation prompt before any marker of reasoning."""
        marks: tuple[str, ...] = ()
        if reasoning:
            marks = (reasoning.opener, reasoning.closer, *reasoning.other_openers, *reasoning.answer_openers)
        for header in (self._added_by_prompt(), self._prompt):
            for mark in filter(None, map(str.strip, marks)):
                header = header.partition(mark)[0]
            if header.strip():
                return header.strip()
        return ""

    def _added_by_prompt(self) -> str:
        """What follows the user's turn. Some templates write the header as part of that turn."""
        return without_start(self._prompt, shared_start(self._prompt, self.renderer.question()))

    def _find_header(self, prompts: list[str]) -> str:
        answer = SampleReply(content=ANSWER)
        renderings = [self.renderer.turn(answer), self.renderer.earlier_turn(answer)]
        renderings.append(self.renderer.turn(SampleReply(THOUGHT, ANSWER)))
        starts = [re.split(f"{THOUGHT}|{ANSWER}", turn)[0] for turn in renderings if ANSWER in turn]
        header = self._added_by_prompt()
        if not header.strip() or not all(first_piece(header) in start for start in starts):
            header = self._prompt
        for text in (*starts, *prompts):
            places = re.finditer(re.escape(first_piece(header)) or "(?!)", text)
            shared = [shared_start(header, text[place.start() :]) for place in places]
            header = max(shared, key=len, default="") or header
        return header.strip()

    def _after_header(self, text: str) -> str:
        found = re.search(pattern(self.header), text)
        return text[found.end() :] if found else text

    def _find_endings(self) -> tuple[str, str]:
        """The endings of an answer and of calls."""
        answer = SampleReply(content=ANSWER)
        before_answer, _, after_answer = self._after_header(self.renderer.turn(answer)).partition(ANSWER)
        after_answer = after_answer.strip()
        if not self.calls:
            return after_answer, ""
        *_, last_value = self.calls[-1].arguments.values()
        turn, _, after_calls = self.renderer.turn(SampleReply(calls=self.calls)).rpartition(last_value)
        if shared := shared_end(after_answer, after_calls).strip():
            # What else follows an answer closes it, unless nothing has opened it.
            return (shared if before_answer.strip() else after_answer), shared
        if not after_answer:
            # Some templates end an answer only once another turn follows it.
            ending = "".join(markers(self.renderer.earlier_turn(answer).partition(ANSWER)[2])[:1])
            return ending, ending
        ending = "".join(markers(after_answer)[-1:]) or after_answer
        # Others end calls with a token of their own, which asks for the results. It closes no single call.
        last = "".join(piece[0] for piece in pieces(after_calls)[-1:])
        with_text = self.renderer.turn(SampleReply(content=ANSWER, calls=self.calls)).rstrip()
        if is_marker(last) and last not in turn and with_text.endswith(last):
            return ending, last
        return ending, ending
