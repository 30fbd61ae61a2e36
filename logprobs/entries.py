"""One entry for each row that the engine sends."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

from msgspec import Struct

# JSON has neither -inf nor NaN.
FLOOR = -9999.0

# Token ids, logprobs and ranks, as arrays with a `tolist` method and a row for each token.
# Column 0 is the token itself. The others are the likeliest tokens, as many as any in the batch wants.
Rows = Sequence[Any]


class Entry(Struct, gc=False):
    token_id: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]
    # Where the token's text starts in the text of its channel.
    offset: int = 0


def read_rows(rows: Rows, top: int) -> list[Entry]:
    """The entries of `rows`, each with exactly `top` alternatives."""
    return list(map(_entry, rows[0].tolist(), rows[1].tolist(), rows[2].tolist(), repeat(top + 1)))


def read_prompt_rows(rows: Rows | None, top: int) -> list[Entry | None]:
    """An entry for each token of a prompt. Nothing predicts the first, which has no row."""
    return [None, *(() if rows is None else read_rows(rows, top))]


def _entry(ids: list[int], values: list[float], rank: int, width: int) -> Entry:
    # No logprob is positive, so one sum finds any that is too low, and NaN fails every comparison.
    if not sum(values) > FLOOR:
        values = [value if value > FLOOR else FLOOR for value in values]
    return Entry(ids[0], values[0], rank, ids[1:width], values[1:width])
