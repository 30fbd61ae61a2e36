"""A sampled turn as it is remembered, and the choice of the one that a history repeats.

The turns that extend one another's tokens are a *rollout*, which is a tree if a client has branched. Each
keeps only the tokens that it adds to its parent's, so a rollout is kept or forgotten as a whole. Without a
store that is done in `rollout_memory.py`, and with one in `app/store/queries/rollouts.py`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct

CLUE_BYTES = 8
# The columns of the clues, which have a row for each turn. `fingerprints.py` says what they are.
_BINDING, _ITEM_ID, _COLUMNS = slice(2), 2, 3
# Of the turns that have one place, only so many of the latest are looked at, and so many bytes in all.
MAX_BRANCHES = 1024
_MAX_COMPARED_BYTES = 2**25


class Turn(Struct, frozen=True, gc=False):
    """All that is remembered of one reply but its tokens."""

    # The run's id, and the choice's index.
    id: str
    place: str
    # Those of each turn of its history, and last its own.
    clues: bytes
    # Of the prompt and the reply as the engine had them: a digest of the tokens and media, and their length.
    digest: str
    length: int
    reply_length: int
    # Whether its last token is the one with which the model ends its turn.
    has_ended: bool
    # If a token limit cut it, so that it can be continued: what its prompt had written of the turn, in UTF-8.
    tail: bytes | None


class NewTurn(NamedTuple):
    """A turn that is to be remembered."""

    turn: Turn
    # The whole prompt and the reply, as 32-bit integers. A media item is only its placeholder.
    tokens: bytes
    # The turn whose tokens those begin with, and how many bytes that is.
    parent_id: str | None
    parent_bytes: int


class HistoryQuery(NamedTuple):
    """The turns of a request's history."""

    places: list[str]
    clues: bytes
    # The clues of all the request's item ids, in any order.
    item_ids: bytes
    # Whether the model is to continue the last turn.
    continues: bool


class Match(NamedTuple):
    """The sampled turn that a history repeats, and its number among the history's turns."""

    turn: Turn
    number: int
    # Whether a branch with other tokens fits the history as well.
    is_ambiguous: bool


class Recalled(NamedTuple):
    """A match, with the tokens of its prompt and its reply."""

    match: Match
    tokens: bytes


class Rollouts(Protocol):
    """Where sampled turns are kept. `owner` stands for a key, and is part of each place too."""

    async def recall_turn(self, query: HistoryQuery, /) -> Recalled | None:
        """The latest turn of a history that is remembered."""

    async def remember_turn(self, owner: str, new: NewTurn, /) -> None:
        """Keep a turn, and forget the owner's oldest rollouts if it needs their room."""


def latest_match(query: HistoryQuery, turns_at: Callable[[str, int], Sequence[Turn]]) -> Match | None:
    """The last of a history's turns that was sampled after just that history.

    `turns_at` gives up to some number of the turns that have a place, the latest first.
    """
    sent, item_ids = _table(query.clues), np.frombuffer(query.item_ids, np.uint64)
    room = _MAX_COMPARED_BYTES
    for number in reversed(range(len(query.places))):
        own = sent[: number + 1]
        if room < own.nbytes:
            break
        turns = turns_at(query.places[number], min(MAX_BRANCHES, room // own.nbytes))
        room -= len(turns) * own.nbytes
        if query.continues and number == len(sent) - 1:
            turns = [turn for turn in turns if turn.tail is not None]
        if turns and (best := _best_fitting(turns, own, item_ids)):
            return Match(best[0], number, any(turn.digest != best[0].digest for turn in best))
    return None


def _best_fitting(turns: Sequence[Turn], sent: np.ndarray, item_ids: np.ndarray) -> list[Turn]:
    """The turns that no clue rules out, and of those the ones with the most item ids in the request.

    An item's id rules nothing out, since clients and gateways make up their own.
    """
    known = np.stack([_table(turn.clues) for turn in turns])
    given = sent[:, _BINDING]
    fits = ((given == 0) | (given == known[:, :, _BINDING])).all(axis=(1, 2))
    named = np.isin(known[:, :, _ITEM_ID], item_ids[item_ids != 0]).sum(axis=1)
    if not fits.any():
        return []
    return [turns[at] for at in np.flatnonzero(fits & (named == named[fits].max()))]


def _table(clues: bytes) -> np.ndarray:
    return np.frombuffer(clues, np.uint64).reshape(-1, _COLUMNS)
