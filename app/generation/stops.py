"""Stop strings, matched in the answer as it streams."""

import math
from collections.abc import Sequence

from parsers import Event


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
        """The raw output before this position is not held here."""
        return self._held[0].start if self._held else math.inf

    def push(self, event: Event) -> list[Event]:
        """What can be delivered now."""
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
