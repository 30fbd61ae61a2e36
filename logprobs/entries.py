"""Logprob entries, one for each token, and the reading of them from the engine's arrays."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

# What stands for -inf and NaN, which JSON lacks.
FLOOR = -9999.0

# Token ids, logprobs and ranks, as arrays with a `tolist` method and a row for each token.
# Column 0 is the token itself. The others are the likeliest tokens, as many as any request asks for.
Rows = Sequence[Any]


class Entry(Struct, gc=False):
    """One token's logprob and rank, and the likeliest tokens in its place."""

    token_id: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]
    # Where the token's text starts in the text of its channel.
    offset: int = 0


class PackedEntries:
    """A growing list of entries, kept in arrays. As objects, they would take seven times the memory."""

    BYTES_PER_LOGPROB = 12
    __slots__ = ("_count", "_floats", "_integers")

    def __init__(self) -> None:
        self._count = 0
        self._integers = array("i")
        self._floats = array("d")

    def __iadd__(self, entries: Iterable[Entry]) -> "PackedEntries":
        for entry in entries:
            self._integers.fromlist(
                [entry.token_id, entry.rank, entry.offset, len(entry.top_ids), *entry.top_ids]
            )
            self._floats.fromlist([entry.logprob, *entry.top_logprobs])
            self._count += 1
        return self

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Entry]:
        integers_at = floats_at = 0
        for _ in range(self._count):
            token_id, rank, offset, top = self._integers[integers_at : integers_at + 4]
            top_ids = self._integers[integers_at + 4 : integers_at + 4 + top].tolist()
            logprob, *top_logprobs = self._floats[floats_at : floats_at + 1 + top]
            yield Entry(token_id, logprob, rank, top_ids, top_logprobs, offset)
            integers_at += 4 + top
            floats_at += 1 + top


def read_rows(rows: Rows, top: int) -> list[Entry]:
    """The entries of `rows`, each with exactly `top` alternatives."""
    entries, width = [], top + 1
    all_values, ranks = rows[1].tolist(), rows[2].tolist()
    for at, ids in enumerate(rows[0].tolist()):
        values = all_values[at]
        # One -inf or NaN shows in the sum, and NaN fails the comparison too.
        if not sum(values) > FLOOR:
            values = [value if value > FLOOR else FLOOR for value in values]
        entries.append(Entry(ids[0], values[0], ranks[at], ids[1:width], values[1:width]))
    return entries


def read_prompt_rows(rows: Rows | None, top: int) -> list[Entry | None]:
    """An entry for each token of a prompt, and None for the first, which nothing predicts."""
    if rows is None:
        return [None]
    return [None, *read_rows(rows, top)]
