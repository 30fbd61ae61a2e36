"""Decides which channel each token's entry belongs to, and which delta it travels with."""

from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

from msgspec import Struct

from logprobs.entries import Entry

Channel = TypeVar("Channel", bound=Hashable)


class _Token(Struct, Generic[Channel], gc=False):
    entry: Entry
    start: int
    end: int
    channel: Channel | None = None


class Aligner(Generic[Channel]):
    """Holds each entry until all of its token's text has been delivered or dropped.

    Positions count the characters of the raw output. A token that holds part of a character spans all of it.
    A token whose text lies in two channels belongs to `answer`, or else to the first. One that lies in none
    (a marker, framing, a stop string) has no entry, unless `keep_all` puts it in `answer`.
    """

    def __init__(self, answer: Channel, keep_all: bool = False) -> None:
        self.cumulative_logprob = 0.0
        self._answer = answer
        self._keep_all = keep_all
        self._answer_length = 0
        self._held: deque[_Token[Channel]] = deque()

    @property
    def holds_entries(self) -> bool:
        return bool(self._held)

    def add(self, entry: Entry, start: int, end: int) -> None:
        self.cumulative_logprob += entry.logprob
        self._held.append(_Token(entry, start, end))

    def pass_through(self, entry: Entry, channel: Channel, length: int) -> bool:
        """`add`, `claim` and `release` in one, for a token that is delivered whole. False if others wait."""
        if self._held:
            return False
        self.cumulative_logprob += entry.logprob
        entry.offset = self._answer_length
        if channel == self._answer:
            self._answer_length += length
        return True

    def claim(self, channel: Channel, start: int, end: int) -> None:
        """The raw text from `start` to `end` is being delivered in `channel`."""
        is_answer = channel == self._answer
        for token in self._held:
            if token.start >= end:
                break
            if token.end <= start or token.channel == self._answer:
                continue
            if is_answer or token.channel is None:
                token.channel = channel
                token.entry.offset = self._answer_length + max(token.start - start, 0)
        if is_answer:
            self._answer_length += end - start

    def release(self, position: float) -> list[tuple[Channel, Entry]]:
        """The entries, in order, of the tokens that end by `position`, before which nothing is undecided."""
        held, released = self._held, []
        while held and held[0].end <= position:
            token = held.popleft()
            if token.channel is not None:
                released.append((token.channel, token.entry))
            elif self._keep_all:
                token.entry.offset = self._answer_length
                released.append((self._answer, token.entry))
        return released
