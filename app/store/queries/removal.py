"""Removing entries, which are responses and conversations: on request, when they expire, and for room.

What entries share goes with the last of them. Two transactions that each removed one of the last two would
both leave it, so removals take turns. A writer that is about to share a row as it goes is stopped by a
foreign key, and tries again.
"""

from time import monotonic
from typing import Any

from sqlalchemy import Table, bindparam, delete, func, select

from app.store.database.database import store_full
from app.store.database.prepared import Prepared
from app.store.database.transaction import Transaction
from app.store.queries import documents, histories
from app.store.queries.responses import require
from app.store.records import UNFINISHED
from app.store.tables import (
    conversation_items,
    conversations,
    events,
    leases,
    long_settings,
    responses,
    size_changes,
)

# A transaction removes old entries for this long at most, since others wait for it. The next one goes on.
_REMOVING_SECONDS = 0.25
_SIZE = Prepared(select(func.sum(size_changes.c.bytes)))
_TAKE_SIZE_CHANGES = delete(size_changes).returning(size_changes.c.bytes)


def _oldest(table: Table) -> Any:
    """A query for the oldest finished entry that was last written `before` a time."""
    query = select(table.c.id, table.c.written_at).where(table.c.written_at < bindparam("before"))
    if table is responses:
        query = query.where(responses.c.status.not_in(UNFINISHED))
    return query.order_by(table.c.written_at).limit(1)


HAS_OLDER = _oldest(responses).exists() | _oldest(conversations).exists()
# One that another transaction is writing is no longer old.
_OLDEST_RESPONSE = _oldest(responses).with_for_update(skip_locked=True)
_OLDEST_CONVERSATION = _oldest(conversations).with_for_update(skip_locked=True)


def delete_response(tx: Transaction, owner: str, response_id: str) -> None:
    tx.backend.lock_removals(tx.connection)
    require(tx, owner, response_id)
    _remove_response(tx, response_id)


def remove_conversation(tx: Transaction, conversation_id: str) -> None:
    members = conversation_items.c
    removed = tx.delete(conversation_items, members.conversation_id == conversation_id, members.document)
    tx.delete(conversations, conversations.c.id == conversation_id)
    documents.release(tx, [row.document for row in removed])


def _remove_response(tx: Transaction, response_id: str) -> None:
    tx.delete(leases, leases.c.response_id == response_id)
    tx.delete(events, events.c.response_id == response_id)
    settings = tx.delete(long_settings, long_settings.c.response_id == response_id, long_settings.c.document)
    released = [row.document for row in settings]
    for row in tx.delete(responses, responses.c.id == response_id, responses.c.last_item):
        if row.last_item:
            released += histories.release(tx, row.last_item)
    documents.release(tx, released)


def stored_bytes(tx: Transaction) -> int:
    ((recorded,),) = tx.run(_SIZE)
    return int(recorded or 0) + tx.added_bytes


def fold_size_changes(tx: Transaction) -> None:
    """Replace them with their sum, which the transaction records as its own change."""
    tx.backend.lock_removals(tx.connection)
    tx.added_bytes += sum(tx.execute(_TAKE_SIZE_CHANGES).scalars())


def make_room(tx: Transaction) -> None:
    """For what the transaction has added. If there can be none, it is undone, and so nothing is removed."""
    if tx.added_bytes > tx.most_bytes or not _evict(tx):
        raise store_full(f"this request does not fit in its {tx.most_bytes} bytes (--max-store-bytes)")


def tidy(tx: Transaction) -> bool:
    """Remove some of what has expired or doesn't fit. Returns whether more may be left."""
    tx.backend.lock_removals(tx.connection)
    deadline = monotonic() + _REMOVING_SECONDS
    while _remove_oldest(tx, before=tx.oldest_kept):
        if monotonic() > deadline:
            return True
    return _evict(tx) and tx.evictions > 0


def _evict(tx: Transaction) -> bool:
    """Remove the oldest entries while the store is too large. False if it is, and none can be removed."""
    if stored_bytes(tx) <= tx.most_bytes:
        return True
    tx.backend.lock_removals(tx.connection)
    deadline = monotonic() + _REMOVING_SECONDS
    while stored_bytes(tx) > tx.most_bytes and monotonic() < deadline:
        if not _remove_oldest(tx, before=tx.now):
            return False
        tx.evictions += 1
    return True


def _remove_oldest(tx: Transaction, before: float) -> bool:
    """Returns whether there was an entry that was last written before that time."""
    response = tx.execute(_OLDEST_RESPONSE, {"before": before}).first()
    conversation = tx.execute(_OLDEST_CONVERSATION, {"before": before}).first()
    if response and (not conversation or response.written_at <= conversation.written_at):
        _remove_response(tx, response.id)
    elif conversation:
        remove_conversation(tx, conversation.id)
    return bool(response or conversation)
