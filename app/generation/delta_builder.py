"""Turns one choice's tokens into deltas: the parser, then stop strings, then logprob entries."""

import math
from collections.abc import Sequence

from app.generation.delta import Delta
from app.generation.task import Task
from app.prompt.builder import Prompt
from logprobs import Aligner, Entry
from parsers import Event, Family, Kind, Outcome, Parser

REASONING, CONTENT, CALL, ARGUMENTS = Kind.REASONING, Kind.CONTENT, Kind.CALL, Kind.ARGUMENTS


class DeltaBuilder:
    """Builds a choice's deltas one token at a time, so its text can't depend on the engine's steps.

    A token passes three stages, and each may hold something back:

    1. The parser turns it into events. It holds text that may be the start of a marker.
    2. The stop filter passes the events on. It holds content that may be the start of a stop string.
    3. Events become deltas. The aligner holds the token's logprob entry until all of the token's text has
       come through the first two stages, so that the entry travels with the delta that completes it.

    The stages speak of text by its position in the raw output. Each says how far it has `settled`.
    """

    def __init__(self, task: Task, parser: Parser, family: Family, prompt: Prompt, id_seed: str) -> None:
        """The ids of calls derive from `id_seed`, so the same tokens give the same ids in any process."""
        self.parser = parser
        self.calls = 0
        # Those of the calls that have ended.
        self.outcomes: list[Outcome] = []
        self.has_content = False
        # For the content fallback.
        self.reasoning: list[str] = []
        # The choice is over, whatever else the engine writes.
        self.stopped = False
        self._stops = StopFilter(task.stop, task.include_stop) if task.stop else None
        self._aligner: Aligner[Kind] | None = None
        if task.sampling.logprobs is not None:
            self._aligner = Aligner(CONTENT, keep_all=task.all_logprobs)
        self._family = family
        self._id_seed = id_seed
        self._past_call_ids = prompt.past_call_ids
        self._call_ids: set[str] = set()
        # Where a family that numbers its ids counts from. It moves up to skip ids that are taken.
        self._first_index = prompt.past_calls
        self._allows_parallel_calls = task.tools is None or task.tools.parallel
        # Those that went through `read`, as all do if there are stop strings.
        self._tokens = 0
        self._min_tokens = task.sampling.min_tokens
        self._hides_reasoning = bool(task.thinking.hidden)
        self._drops_reasoning = self._hides_reasoning and not task.encodes_hidden_reasoning
        self._delivers_all = not task.stop and not self._hides_reasoning
        self._may_pass_through = self._delivers_all

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched if self._stops else None

    @property
    def is_in_call(self) -> bool:
        return self.calls > len(self.outcomes)

    @property
    def cumulative_logprob(self) -> float | None:
        return self._aligner.cumulative_logprob if self._aligner else None

    def pass_through(self, token: int, entry: Entry | None) -> list[Delta] | None:
        """`read`, for a token that is only more text while nothing is held back, as nearly all are.

        The later stages then have nothing to decide. Any other token gives None, and is not read.
        This saves 9% of a chat token's CPU time, and 15% with logprobs.
        """
        if not self._may_pass_through:
            return None
        parser = self.parser
        start = parser.position
        text = parser.feed_text(token, entry is None)
        if not text:
            return None if text is None else []
        kind = parser.text_kind
        if kind is CONTENT:
            self.has_content = True
        elif kind is REASONING:
            self.reasoning.append(text)
        if entry is None or self._aligner is None:
            return [Delta(kind, text, self.calls - 1)]
        self._aligner.pass_through(entry, kind, parser.position - start)
        return [Delta(kind, text, self.calls - 1, "", [entry])]

    def read(self, token: int, entry: Entry | None, deltas: list[Delta]) -> None:
        """Add what one token brings to `deltas`."""
        self._tokens += 1
        parser = self.parser
        start = parser.position
        events = parser.feed(token)
        if entry is not None and self._aligner:
            # A token that ends in part of a character spans all of that character.
            self._aligner.add(entry, start, parser.position + parser.partial)
        if self._stops:
            self._filter(self._stops, events, deltas)
        else:
            for event in events:
                self._emit(event, deltas)
        if entry is not None and not self.stopped:
            self._attach_entries(self._settled(), deltas)

    def read_stop_token(self, entry: Entry | None, deltas: list[Delta]) -> None:
        """Read a token that counts, and may have an entry, but has no text."""
        self._tokens += 1
        if entry is not None and self._aligner:
            self._aligner.add(entry, self.parser.position, self.parser.position)
            self._attach_entries(self._settled(), deltas)

    def finish(self, deltas: list[Delta], *, truncated: bool) -> None:
        """Release all that the stages still hold."""
        if not self.stopped:
            events = self.parser.finish(truncated)
            if self._stops:
                self._filter(self._stops, events, deltas)
                events = self._stops.flush()
            for event in events:
                self._emit(event, deltas)
        if self.is_in_call:  # The choice stopped before the parser's last word on the call.
            self._end_call(Outcome.CUT, deltas)
        self._attach_entries(math.inf, deltas)

    def _settled(self) -> float:
        if self._stops:
            return min(self.parser.settled, self._stops.settled)
        return self.parser.settled

    def _filter(self, stops: "StopFilter", events: Sequence[Event], deltas: list[Delta]) -> None:
        for event in events:
            if self.stopped:
                return
            if event.kind is CONTENT and self._tokens > self._min_tokens:
                passed = stops.push(event)
            else:
                passed = [*stops.flush(), event]
            for each in passed:
                self._emit(each, deltas)
            if stops.matched is not None:
                self.stopped = True

    def _emit(self, event: Event, deltas: list[Delta]) -> None:
        kind, text = event.kind, event.text
        if self.stopped:
            return
        if kind is CALL:
            self._emit_call(event, deltas)
            return
        if self._aligner:
            self._attach_entries(event.start, deltas)
            self._aligner.claim(kind, event.start, event.end)
        if kind is CONTENT:
            self.has_content = True
        elif kind is REASONING:
            if self._drops_reasoning:
                return
            self.reasoning.append(text)
        if deltas and deltas[-1].kind is kind:
            deltas[-1].text += text
        elif text:
            deltas.append(Delta(kind, text, self.calls - 1))
        if event.outcome:
            self._end_call(event.outcome, deltas)

    def _emit_call(self, event: Event, deltas: list[Delta]) -> None:
        if self.calls and not self._allows_parallel_calls:
            # The grammar forbids a second call. Where none could be enforced, the reply ends in its place.
            self.stopped = True
            return
        if self._aligner:
            self._attach_entries(event.start, deltas)
            self._aligner.claim(ARGUMENTS, event.start, event.end)
        deltas.append(Delta(CALL, event.text, self.calls, self._unused_id(event)))
        self.calls += 1

    def _unused_id(self, call: Event) -> str:
        """The model's own id, or else a new one. Clients pair results by id, so none may come twice."""
        call_id = call.call_id
        if not call_id or self._is_taken(call_id):
            call_id = self._new_id(call.text)
        while self._is_taken(call_id):
            self._first_index += 1
            taken, call_id = call_id, self._new_id(call.text)
            if call_id == taken:  # The family's form has no number and nothing random.
                break
        self._call_ids.add(call_id)
        return call_id

    def _new_id(self, name: str) -> str:
        return self._family.new_call_id(name, self._first_index + self.calls, self._id_seed)

    def _is_taken(self, call_id: str) -> bool:
        return call_id in self._call_ids or call_id in self._past_call_ids

    def _end_call(self, outcome: Outcome, deltas: list[Delta]) -> None:
        if not deltas or deltas[-1].kind is not ARGUMENTS:
            deltas.append(Delta(ARGUMENTS, "", self.calls - 1))
        deltas[-1].outcome = outcome
        self.outcomes.append(outcome)

    def _attach_entries(self, position: float, deltas: list[Delta]) -> None:
        """Give the entries of the tokens that end by `position` to the latest delta, or to an empty one."""
        if self._aligner is None:
            return
        for kind, entry in self._aligner.release(position):
            if kind is REASONING and self._hides_reasoning:
                continue
            if not deltas or not _takes_entry(deltas[-1], kind):
                deltas.append(Delta(kind, "", self.calls - 1))
            last = deltas[-1]
            if last.entries is None:
                last.entries = []
            last.entries.append(entry)
        self._may_pass_through = self._delivers_all and not self._aligner.holds_entries


def _takes_entry(delta: Delta, kind: Kind) -> bool:
    """Whether an entry of this kind goes with `delta`. A call's name counts as its arguments."""
    return delta.kind is kind or (delta.kind is CALL and kind is ARGUMENTS)


class StopFilter:
    """Holds back the end of the answer for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._include = include
        self._initials = {stop[0] for stop in stops}
        self._held: list[Event] = []
        self._text = ""

    @property
    def settled(self) -> float:
        """The position in the raw output before which nothing is held here."""
        return self._held[0].start if self._held else math.inf

    def push(self, event: Event) -> list[Event]:
        """Take more content, and return what can be delivered now."""
        if not self._held and self._initials.isdisjoint(event.text):
            return [event]
        self._held.append(event)
        self._text = text = self._text + event.text
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if not found:
            return self._take(self._undecided_from(text))
        # The match that completes first wins, and the longest of those.
        end, start, self.matched = min(found)
        released = self._take(end if self._include else start)
        self._held, self._text = [], ""
        return released

    def flush(self) -> list[Event]:
        return self._take(len(self._text))

    def _undecided_from(self, text: str) -> int:
        for at, character in enumerate(text):
            if character in self._initials and any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)

    def _take(self, length: int) -> list[Event]:
        self._text = self._text[length:]
        taken: list[Event] = []
        while length:
            event = self._held[0]
            if len(event.text) > length:
                cut = event.start + length
                self._held[0] = Event(event.kind, event.text[length:], cut, event.end)
                return [*taken, Event(event.kind, event.text[:length], event.start, cut)]
            taken.append(self._held.pop(0))
            length -= len(event.text)
        return taken
