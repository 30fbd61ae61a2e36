"""One choice's tokens to deltas: the parser, then stop strings, then logprob entries."""

import math
from collections.abc import Sequence

from app.generation.delta import Delta
from app.generation.stops import StopFilter
from app.generation.task import Task
from logprobs import Aligner, Entry
from parsers import Event, Family, Kind, Parser

REASONING, CONTENT, CALL, ARGUMENTS = Kind.REASONING, Kind.CONTENT, Kind.CALL, Kind.ARGUMENTS


class Composer:
    """Works one token at a time, so the result can't depend on how the engine groups them."""

    def __init__(self, task: Task, parser: Parser, family: Family, first_call: int) -> None:
        self.parser = parser
        self.tokens = 0
        self.calls = 0
        self.has_content = False
        self.reasoning: list[str] = []
        # The choice is over, whatever else the engine writes.
        self.stopped = False
        self.stops = StopFilter(task.stop, task.include_stop) if task.stop else None
        wants_entries = task.sampling.logprobs is not None
        self.aligner = Aligner(CONTENT, task.all_logprobs) if wants_entries else None
        self._family = family
        self._first_call = first_call
        self._most_calls = 1 if task.tools and not task.tools.parallel else math.inf
        self._min_tokens = task.sampling.min_tokens
        self._hidden = bool(task.thinking.hidden)
        self._plain = not (self._hidden or self.stops)

    def read(self, token: int | None, entry: Entry | None, deltas: list[Delta]) -> None:
        """Add what one token brings to `deltas`. None is a stop token, which counts but isn't written."""
        self.tokens += 1
        parser = self.parser
        start = parser.position
        events: Sequence[Event] = () if token is None else parser.feed(token)
        if len(events) == 1 and self._plain and not deltas:
            # The usual case: the token is one delta of text, and nothing else has a claim on it.
            event = events[0]
            kind, text = event.kind, event.text
            if text and kind is not CALL and (entry is None or self._passes(entry, event, start)):
                if kind is REASONING:
                    self.reasoning.append(text)
                elif kind is CONTENT:
                    self.has_content = True
                return deltas.append(
                    Delta(kind, text, self.calls - 1, "", None if entry is None else [entry])
                )
        if entry is not None:
            assert self.aligner
            self.aligner.add(entry, start, start if token is None else parser.position + parser.partial)
        for event in events:
            self._filter(event, deltas)
        if entry is not None and not self.stopped:
            self._attach(min(parser.settled, self.stops.settled if self.stops else math.inf), deltas)

    def finish(self, truncated: bool, deltas: list[Delta]) -> None:
        if not self.stopped:
            for event in self.parser.finish(truncated):
                self._filter(event, deltas)
            for event in self.stops.flush() if self.stops else ():
                self._emit(event, deltas)
        if self.aligner:
            self._attach(math.inf, deltas)

    def _passes(self, entry: Entry, event: Event, start: int) -> bool:
        """Whether the entry can go with `event` at once, because that is all of the token and no more."""
        assert self.aligner
        is_whole = event.start == start and event.end == self.parser.position and not self.parser.partial
        return is_whole and self.aligner.pass_through(entry, event.kind, event.end - start)

    def _filter(self, event: Event, deltas: list[Delta]) -> None:
        if self.stopped or not self.stops:
            return self._emit(event, deltas)
        searched = event.kind is CONTENT and self.tokens > self._min_tokens
        for released in self.stops.push(event) if searched else [*self.stops.flush(), event]:
            self._emit(released, deltas)
        self.stopped |= self.stops.matched is not None

    def _emit(self, event: Event, deltas: list[Delta]) -> None:
        kind, text = event.kind, event.text
        if self.stopped or (kind is CALL and self._is_surplus_call()):
            return
        if self.aligner:
            self._attach(event.start, deltas)
            self.aligner.claim(ARGUMENTS if kind is CALL else kind, event.start, event.end)
        if kind is CONTENT:
            self.has_content = True
        elif kind is REASONING:
            if self._hidden:
                return
            self.reasoning.append(text)
        if kind is CALL:
            call_id = event.call_id or self._family.new_call_id(text, self._first_call + self.calls)
            deltas.append(Delta(CALL, text, self.calls, call_id))
            self.calls += 1
        elif deltas and deltas[-1].kind is kind:
            deltas[-1].text += text
        elif text:
            deltas.append(Delta(kind, text, self.calls - 1))

    def _is_surplus_call(self) -> bool:
        """The grammar forbids one. Where none could be enforced, the reply ends in its place."""
        self.stopped = self.calls >= self._most_calls
        return self.stopped

    def _attach(self, position: float, deltas: list[Delta]) -> None:
        assert self.aligner
        for kind, entry in self.aligner.release(position):
            if kind is REASONING and self._hidden:
                continue
            if not deltas or (deltas[-1].kind is not kind and (deltas[-1].kind, kind) != (CALL, ARGUMENTS)):
                deltas.append(Delta(kind, "", self.calls - 1))
            last = deltas[-1]
            if last.entries is None:
                last.entries = []
            last.entries.append(entry)
