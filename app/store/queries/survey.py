"""One look at the whole store, to see whether it needs upkeep."""

from typing import NamedTuple

from sqlalchemy import func, select

from app.store.database.transaction import Transaction
from app.store.database.versions import check_version
from app.store.queries import removal
from app.store.tables import leases, size_changes

_SUMMARY = select(func.count(), removal.HAS_OLDER).select_from(size_changes)
_LEASES = select(leases.c.response_id, leases.c.renewals)


class Survey(NamedTuple):
    size: int
    size_changes: int
    needs_tidying: bool
    # The count of renewals, by the id of each unfinished response.
    leases: dict[str, int]


def survey(tx: Transaction) -> Survey:
    check_version(tx.connection, tx.backend)
    size = removal.stored_bytes(tx)
    changes, has_expired = tx.execute(_SUMMARY, {"before": tx.oldest_kept}).one()
    return Survey(
        size,
        size_changes=changes,
        needs_tidying=size > tx.most_bytes or has_expired,
        leases=dict(tx.execute(_LEASES).all()),
    )
