"""Aligns logprob entries with parsed text: which channel each belongs to, and when it may be sent.

A channel is a kind of text in a reply, such as reasoning or content. A parser holds text back and drops
markers, so a token's text may be sent later than it was sampled, or never.
"""

from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

from msgspec import Struct

from logprobs.entries import Entry

Channel = TypeVar("Channel", bound=Hashable)


class _Token(Struct, Generic[Channel], gc=False):
    """A held entry, its token's span in the raw output, and the channel that has claimed it."""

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
        """Hold the entry of the token whose raw text runs from `start` to `end`."""
        self.cumulative_logprob += entry.logprob
        self._held.append(_Token(entry, start, end))

    def pass_through(self, entry: Entry, channel: Channel, length: int) -> bool:
        """Do `add`, `claim` and `release` at once, for a token whose `length` characters are delivered whole.

        Return False, and do nothing, if other entries are held.
        """
        if self._held:
            return False
        self.cumulative_logprob += entry.logprob
        entry.offset = self._answer_length
        if channel == self._answer:
            self._answer_length += length
        return True

    def claim(self, channel: Channel, start: int, end: int) -> None:
        """Note that the raw text from `start` to `end` is being delivered in `channel`."""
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
        """Take the entries of the tokens that end by `position`. No later claim may start before it."""
        held, released = self._held, []
        while held and held[0].end <= position:
            token = held.popleft()
            if token.channel is not None:
                released.append((token.channel, token.entry))
            elif self._keep_all:
                token.entry.offset = self._answer_length
                released.append((self._answer, token.entry))
        return released
