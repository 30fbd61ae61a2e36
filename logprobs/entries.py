"""Logprob entries, one for each token, and the reading of them from the engine's arrays."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

# What stands for -inf and NaN, which JSON lacks.
FLOOR = -9999.0
# An entry with more alternatives is wide. It may have the whole vocabulary, so it keeps them in arrays.
MAX_NARROW = 1024

# Token ids, logprobs and ranks, as arrays with a `tolist` method and a row for each token.
# Column 0 is the token itself. The others are the likeliest tokens, or those that the request has listed.
# There are as many as any request of the step asks for.
Rows = Sequence[Any]


class Entry(Struct, gc=False):
    """One token's logprob and rank, and the likeliest tokens in its place."""

    token_id: int
    logprob: float
    rank: int
    top_ids: Sequence[int]
    top_logprobs: Sequence[float]
    # Where the token's text starts in the text of its channel.
    offset: int = 0

    @property
    def is_wide(self) -> bool:
        return len(self.top_ids) > MAX_NARROW


class PackedEntries:
    """A growing list of entries, kept in arrays. As objects, they would take seven times the memory."""

    BYTES_PER_LOGPROB = 12
    __slots__ = ("_count", "_floats", "_integers", "_wide")

    def __init__(self) -> None:
        self._count = 0
        self._integers = array("i")
        self._floats = array("d")
        # These are packed already. By their position.
        self._wide: dict[int, Entry] = {}

    def __iadd__(self, entries: Iterable[Entry]) -> "PackedEntries":
        for entry in entries:
            if (top := len(entry.top_ids)) > MAX_NARROW:
                self._wide[self._count] = entry
            else:
                self._integers.fromlist([entry.token_id, entry.rank, entry.offset, top, *entry.top_ids])
                self._floats.fromlist([entry.logprob, *entry.top_logprobs])
            self._count += 1
        return self

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Entry]:
        integers_at = floats_at = 0
        for at in range(self._count):
            if at in self._wide:
                yield self._wide[at]
                continue
            token_id, rank, offset, top = self._integers[integers_at : integers_at + 4]
            top_ids = self._integers[integers_at + 4 : integers_at + 4 + top].tolist()
            logprob, *top_logprobs = self._floats[floats_at : floats_at + 1 + top]
            yield Entry(token_id, logprob, rank, top_ids, top_logprobs, offset)
            integers_at += 4 + top
            floats_at += 1 + top


def read_rows(rows: Rows, top: int) -> list[Entry]:
    """The entries of `rows`, each with exactly `top` alternatives."""
    if top > MAX_NARROW:
        return _wide_entries(rows, top)
    entries, width = [], top + 1
    all_values, ranks = rows[1].tolist(), rows[2].tolist()
    for at, ids in enumerate(rows[0].tolist()):
        values = all_values[at]
        # One -inf or NaN shows in the sum, and NaN fails the comparison too.
        if not sum(values) > FLOOR:
            values = [value if value > FLOOR else FLOOR for value in values]
        entries.append(Entry(ids[0], values[0], ranks[at], ids[1:width], values[1:width]))
    return entries


def read_listed_rows(rows: Rows, listed: list[int]) -> list[Entry]:
    """The entries of a request that has `listed` its alternatives. As in vLLM, each has its own token first.

    Raises `ValueError` if the rows are of other tokens.
    """
    entries = read_rows(rows, len(listed))
    for entry in entries:
        if entry.top_ids != listed:
            raise ValueError("The engine sent the logprobs of other tokens than were listed.")
        scores = {entry.token_id: entry.logprob}
        scores.update(zip(listed, entry.top_logprobs, strict=True))
        entry.top_ids, entry.top_logprobs = list(scores), list(scores.values())
    return entries


def _wide_entries(rows: Rows, top: int) -> list[Entry]:
    """As `read_rows`, without an object for each alternative."""
    all_ids: Any = np.asarray(rows[0])[:, : top + 1].astype(np.int32)
    all_values: Any = np.fmax(np.asarray(rows[1])[:, : top + 1], FLOOR, dtype=np.float32)
    return [
        Entry(int(ids[0]), float(values[0]), rank, ids.data[1:], values.data[1:])
        for ids, values, rank in zip(all_ids, all_values, rows[2].tolist(), strict=True)
    ]


def read_prompt_rows(rows: Rows | None, top: int) -> list[Entry | None]:
    """An entry for each token of a prompt, and None for the first, which nothing predicts."""
    if rows is None:
        return [None]
    return [None, *read_rows(rows, top)]
