"""One look at the whole store, to see whether it needs upkeep."""

from collections import Counter
from typing import NamedTuple

from sqlalchemy import bindparam, func, select

from app.store.database.transaction import Transaction
from app.store.database.versions import check_version
from app.store.queries.space import older
from app.store.tables import conversations, leases, responses, size_changes

_HAS_EXPIRED = (
    older(responses, bindparam("response")).exists()
    | older(conversations, bindparam("conversation")).exists()
)
_SUMMARY = select(func.count(), _HAS_EXPIRED).select_from(size_changes)
_LEASES = select(leases.c.response_id, leases.c.renewals)


class StoreSummary(NamedTuple):
    # What each owner holds.
    sizes: Counter[str]
    # The rows of `size_changes` beyond one for each owner.
    unfolded: int
    needs_tidying: bool
    # The count of renewals, by the id of each unfinished response.
    leases: dict[str, int]


def survey(tx: Transaction) -> StoreSummary:
    check_version(tx.connection, tx.backend)
    sizes, limits = tx.sizes(), tx.limits
    oldest = {"response": tx.oldest_response, "conversation": tx.oldest_conversation}
    changes, has_expired = tx.execute(_SUMMARY, oldest).one()
    must_evict = limits.evicts and sizes.total() > limits.max_bytes and bool(limits.above_their_share(sizes))
    return StoreSummary(
        sizes,
        unfolded=changes - len(sizes),
        needs_tidying=has_expired or must_evict,
        leases=dict(tx.execute(_LEASES).all()),
    )
