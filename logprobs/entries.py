"""One entry for each row that the engine sends."""

from collections.abc import Sequence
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
    """An entry for each token of a prompt. Nothing predicts the first, which has no row."""
    if rows is None:
        return [None]
    return [None, *read_rows(rows, top)]
