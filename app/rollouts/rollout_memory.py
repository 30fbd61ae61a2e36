"""Keeps rollouts in memory, for a server without a store.

A lone front-end has the memory in its own process. With several, the main process has it, and each front-end
calls it through a pipe.
"""

import contextlib
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any

from app.rollouts.sampled_turns import HistoryQuery, NewTurn, Recalled, Turn, latest_match
from app.work import in_thread

# What a turn takes beside its tokens, clues and tail: its objects, and its places in the tables.
_TURN_BYTES = 1200


@dataclass(slots=True, frozen=True)
class _Kept:
    """A turn, and the tokens that it adds to its parent's."""

    turn: Turn
    tokens: bytes
    parent_id: str | None
    owner: str
    # The id of its rollout's first turn.
    rollout_id: str

    @property
    def size(self) -> int:
        return _size_of(self.turn, len(self.tokens))


class RolloutMemory:
    """Rollouts within `max_bytes`, for all threads.

    When it is full, the owner that holds the most loses the rollout that it used longest ago. So an owner
    loses nothing while it holds no more than an equal part.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._turns: dict[str, _Kept] = {}
        # By place, and then by id, in the order in which they came.
        self._places = defaultdict[str, dict[str, Turn]](dict)
        # By owner, and then by the rollout's id: the ids of its turns. The least recently used comes first.
        self._rollouts = defaultdict[str, OrderedDict[str, list[str]]](OrderedDict)
        self._sizes = Counter[str]()
        self.size = 0

    def call(self, method: str, *arguments: Any) -> Any:
        """Run `recall` or `remember`."""
        with self._lock:
            return getattr(self, f"_{method}")(*arguments)

    def serve(self, pipe: Connection) -> None:
        """Answer the calls of one front-end, in a thread, until that has ended."""

        def answer() -> None:
            with pipe, contextlib.suppress(EOFError, ConnectionError):
                while True:
                    pipe.send(self.call(*pipe.recv()))

        threading.Thread(target=answer, name="rollouts", daemon=True).start()

    def _recall(self, query: HistoryQuery) -> Recalled | None:
        match = latest_match(query, self._turns_at)
        if match is None:
            return None
        chain = [self._turns[match.turn.id]]
        self._rollouts[chain[0].owner].move_to_end(chain[0].rollout_id)
        while parent_id := chain[-1].parent_id:
            chain.append(self._turns[parent_id])
        return Recalled(match, b"".join(kept.tokens for kept in reversed(chain)))

    def _turns_at(self, place: str, count: int) -> list[Turn]:
        return list(islice(reversed(self._places.get(place, {}).values()), count))

    def _remember(self, owner: str, new: NewTurn) -> None:
        turn = new.turn
        if turn.id in self._turns or not self._make_room(owner, new):
            return
        if parent := self._turns.get(new.parent_id or ""):
            kept = _Kept(turn, new.tokens[new.parent_bytes :], new.parent_id, owner, parent.rollout_id)
        else:
            kept = _Kept(turn, new.tokens, None, owner, turn.id)
        self._turns[turn.id] = kept
        self._places[turn.place][turn.id] = turn
        self._rollouts[owner].setdefault(kept.rollout_id, []).append(turn.id)
        self._rollouts[owner].move_to_end(kept.rollout_id)
        self._count(owner, kept.size)

    def _make_room(self, owner: str, new: NewTurn) -> bool:
        """Forget rollouts until a turn fits, and return whether it does. It may lose its parent meanwhile."""
        if _size_of(new.turn, len(new.tokens)) > self._max_bytes:
            return False
        while True:
            size = _size_of(new.turn, len(new.tokens) - new.parent_bytes * (new.parent_id in self._turns))
            if self.size + size <= self._max_bytes:
                return True
            largest, held = self._sizes.most_common(1)[0]
            loser = largest if held > self._sizes[owner] + size else owner
            if loser not in self._sizes:
                return False
            self._forget_oldest(loser)

    def _forget_oldest(self, owner: str) -> None:
        _, turn_ids = self._rollouts[owner].popitem(last=False)
        for kept in map(self._turns.pop, turn_ids):
            turns = self._places[kept.turn.place]
            del turns[kept.turn.id]
            if not turns:
                del self._places[kept.turn.place]
            self._count(owner, -kept.size)
        if not self._rollouts[owner]:
            del self._rollouts[owner], self._sizes[owner]

    def _count(self, owner: str, size: int) -> None:
        self._sizes[owner] += size
        self.size += size


class RolloutsInMemory:
    """A front-end's `Rollouts`. `call` is `RolloutMemory.call`, or reaches that in another process."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    @classmethod
    def through(cls, pipe: Connection) -> "RolloutsInMemory":
        """Those of the memory that serves the other end of `pipe`."""
        lock = threading.Lock()

        def call(*message: Any) -> Any:
            with lock:
                pipe.send(message)
                return pipe.recv()

        return cls(call)

    async def recall_turn(self, query: HistoryQuery) -> Recalled | None:
        recalled: Recalled | None = await in_thread(self._call, "recall", query)
        return recalled

    async def remember_turn(self, owner: str, new: NewTurn) -> None:
        await in_thread(self._call, "remember", owner, new)


def _size_of(turn: Turn, token_bytes: int) -> int:
    return _TURN_BYTES + token_bytes + len(turn.clues) + len(turn.tail or b"")
