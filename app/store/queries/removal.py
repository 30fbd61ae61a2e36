"""Removing entries, which are responses and conversations.

What entries share goes with the last of them. Two transactions that each removed one of the last two would
both leave it, so removals take turns. A writer that is about to share a row as it goes is stopped by a
foreign key, and tries again.
"""

from app.store.database.transaction import Transaction
from app.store.queries import documents
from app.store.tables import (
    conversation_items,
    conversations,
    event_parts,
    events,
    leases,
    long_settings,
    responses,
)


def remove_conversation(tx: Transaction, owner: str, conversation_id: str) -> None:
    """After `lock_removals`."""
    tx.owner, members = owner, conversation_items.c
    removed = tx.delete(conversation_items, members.conversation_id == conversation_id, members.document)
    tx.delete(conversations, conversations.c.id == conversation_id)
    documents.release_documents(tx, [row.document for row in removed])


def remove_response(tx: Transaction, owner: str, response_id: str) -> None:
    """After `lock_removals`."""
    tx.owner = owner
    for table in (leases, event_parts, events):
        tx.delete(table, table.c.response_id == response_id)
    settings = tx.delete(long_settings, long_settings.c.response_id == response_id, long_settings.c.document)
    released = [row.document for row in settings]
    for row in tx.delete(responses, responses.c.id == response_id, responses.c.last_item):
        if row.last_item:
            released += documents.release_history(tx, row.last_item)
    documents.release_documents(tx, released)
