"""Keeps and finds the turns of exact histories, which `app/rollouts/sampled_turns.py` describes."""

from msgspec.structs import asdict
from sqlalchemy import bindparam, literal, select, update

from app import work
from app.rollouts.sampled_turns import HistoryQuery, NewTurn, Recalled, Turn, latest_match
from app.store.database.transaction import Transaction, in_chunks
from app.store.queries.retention import remove_rollout
from app.store.tables import rollouts, turns

_TURN = [turns.c[name] for name in Turn.__struct_fields__]
_AT_PLACE = (
    select(*_TURN)
    .join_from(turns, rollouts)
    .where(turns.c.place == bindparam("place"), rollouts.c.written_at >= bindparam("oldest"))
    .order_by(turns.c.written_at.desc())
)


def recall(tx: Transaction, query: HistoryQuery) -> Recalled | None:
    """The latest turn of a history that the store has."""
    known: set[str] = set()
    for chunk in in_chunks(query.places):
        known.update(tx.execute(select(turns.c.place).where(turns.c.place.in_(chunk)).distinct()).scalars())

    def turns_at(place: str, count: int) -> list[Turn]:
        if place not in known:
            return []
        rows = tx.execute(_AT_PLACE.limit(count), {"place": place, "oldest": tx.oldest_response})
        return [Turn(*row) for row in rows]

    match = latest_match(query, turns_at)
    if match is None:
        return None
    work.reserve(2 * 4 * match.turn.length)
    return Recalled(match, b"".join(_token_pieces(tx, match.turn.id)))


def remember(tx: Transaction, owner: str, new: NewTurn) -> None:
    """Add a turn to its parent's rollout or, if that is gone, as the first of a new one."""
    turn, rollout_id = new.turn, None
    if new.parent_id:
        of_parent = select(turns.c.rollout_id).where(turns.c.id == new.parent_id).scalar_subquery()
        touch = update(rollouts).where(rollouts.c.id == of_parent).values(written_at=tx.now)
        rollout_id = tx.execute(touch.returning(rollouts.c.id)).scalar()
    if rollout_id:
        parent_id, tokens = new.parent_id, new.tokens[new.parent_bytes :]
    else:
        tx.insert(rollouts, [{"id": turn.id, "owner": owner, "written_at": tx.now}])
        rollout_id, parent_id, tokens = turn.id, None, new.tokens
    size = len(tokens) + len(turn.clues) + len(turn.tail or b"")
    row = asdict(turn) | {"rollout_id": rollout_id, "parent_id": parent_id, "tokens": tokens}
    tx.insert(turns, [row | {"written_at": tx.now, "size": size}])


def forget_run(tx: Transaction, owner: str, run_id: str) -> None:
    """Remove the rollout that has a run's only choice. The caller holds `lock_removals`."""
    if rollout_id := tx.execute(select(turns.c.rollout_id).where(turns.c.id == f"{run_id}-0")).scalar():
        remove_rollout(tx, owner, rollout_id)


def _token_pieces(tx: Transaction, turn_id: str) -> list[bytes]:
    """The tokens that each turn adds, from a rollout's first up to this one."""
    last = select(turns.c.id, turns.c.parent_id, literal(0).label("depth")).where(turns.c.id == turn_id)
    path = last.cte("path", recursive=True)
    earlier = select(turns.c.id, turns.c.parent_id, path.c.depth + 1).where(turns.c.id == path.c.parent_id)
    path = path.union_all(earlier)
    pieces = select(turns.c.tokens).join_from(path, turns, turns.c.id == path.c.id)
    return list(tx.execute(pieces.order_by(path.c.depth.desc())).scalars())
