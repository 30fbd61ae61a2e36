"""Conversations: lists of items that a client can add to and remove from."""

from collections.abc import Sequence
from typing import Any

from msgspec import json
from sqlalchemy import Row, func, select, update

from app.errors import ApiError
from app.json_types import JsonObject
from app.store.database.transaction import Transaction, in_chunks
from app.store.queries import retention, stored_items
from app.store.records import ItemPage, Paging, StoredConversation, StoredItem, is_id, not_found, secret_id
from app.store.tables import conversation_items, conversations

# So that one transaction can remove a conversation in good time.
MAX_ITEMS = 50_000

_members = conversation_items.c


def create(
    tx: Transaction, owner: str, metadata: JsonObject, first_items: Sequence[StoredItem]
) -> StoredConversation:
    created = StoredConversation(secret_id("conv"), int(tx.now), metadata)
    text = json.encode(metadata)
    row = {"id": created.id, "owner": owner, "created_at": created.created_at, "written_at": tx.now}
    tx.insert(conversations, [row | {"size": len(text), "metadata": text.decode()}])
    append(tx, owner, created.id, first_items)
    return created


def load(tx: Transaction, owner: str, conversation_id: str, param: str | None = None) -> StoredConversation:
    """The conversation, without its items. Raises a 404 that names `param`."""
    row = tx.execute(select(conversations).where(_is_own_and_unexpired(tx, owner, conversation_id))).first()
    if row is None:
        raise not_found("conversation", conversation_id, param)
    return StoredConversation(row.id, row.created_at, json.decode(row.metadata))


def touch(tx: Transaction, owner: str, conversation_id: str) -> Row[Any] | None:
    """Lock a conversation for a change, and restart its time to expiry. Every change begins with this.

    Returns a row with its `size`, or None if the owner has no such conversation.
    """
    tx.owner = owner
    statement = (
        update(conversations)
        .where(_is_own_and_unexpired(tx, owner, conversation_id))
        .values(written_at=tx.now)
    )
    return tx.execute(statement.returning(conversations.c.size)).first()


def set_metadata(
    tx: Transaction, owner: str, conversation_id: str, metadata: JsonObject
) -> StoredConversation:
    size_before = _touch_or_raise(tx, owner, conversation_id).size
    text = json.encode(metadata)
    values = {"size": len(text), "metadata": text.decode()}
    tx.execute(update(conversations).where(conversations.c.id == conversation_id), values)
    tx.count(len(text) - size_before)
    return load(tx, owner, conversation_id)


def delete(tx: Transaction, owner: str, conversation_id: str) -> None:
    tx.backend.lock_removals(tx.connection)
    _touch_or_raise(tx, owner, conversation_id)
    retention.remove_conversation(tx, owner, conversation_id)


def add_items(tx: Transaction, owner: str, conversation_id: str, added: Sequence[StoredItem]) -> ItemPage:
    _touch_or_raise(tx, owner, conversation_id)
    count = select(func.count()).where(_members.conversation_id == conversation_id)
    if tx.execute(count).scalar_one() + len(added) > MAX_ITEMS:
        raise ApiError(f"A conversation holds at most {MAX_ITEMS} items. Delete some.", param="items")
    return ItemPage(append(tx, owner, conversation_id, added), has_more=False)


def append(
    tx: Transaction, owner: str, conversation_id: str, added: Sequence[StoredItem]
) -> list[StoredItem]:
    """Append items to a conversation that has been touched.

    Returns them as they are listed: one whose id is taken there gets another.
    """
    within = _members.conversation_id == conversation_id
    taken: set[str] = set()
    for chunk in in_chunks([item.id for item in added]):
        taken.update(tx.execute(select(_members.id).where(within, _members.id.in_(chunk))).scalars())
    position = tx.execute(select(func.max(_members.position)).where(within)).scalar() or 0
    listed, rows = [], []
    for item, digest in zip(
        added, stored_items.save_documents(tx, owner, [item.json for item in added]), strict=True
    ):
        item_id = item.id if item.id and item.id not in taken else secret_id(item.id_prefix)
        taken.add(item_id)
        position += 1
        listed.append(StoredItem(item_id, item.json))
        row = {"conversation_id": conversation_id, "position": position, "id": item_id, "document": digest}
        rows.append(row | {"is_original": item.is_original or item_id != item.id})
    tx.insert(conversation_items, rows)
    return listed


def select_items(conversation_id: str) -> Any:
    """A query for the `id`, `document`, `size` and `position` of a conversation's items."""
    columns = select(
        _members.id, _members.document, stored_items.size_of(_members.document), _members.position
    )
    return columns.where(_members.conversation_id == conversation_id)


def item_page(tx: Transaction, owner: str, conversation_id: str, paging: Paging) -> ItemPage:
    load(tx, owner, conversation_id)
    query = select_items(conversation_id).limit(paging.limit + 1)
    ascending = paging.order == "asc"
    if paging.after:
        start = _require_item(tx, conversation_id, paging.after, "after").position
        query = query.where(_members.position > start if ascending else _members.position < start)
    rows = tx.execute(query.order_by(_members.position if ascending else _members.position.desc())).all()
    return stored_items.load_page(tx, rows, paging)


def load_item(tx: Transaction, owner: str, conversation_id: str, item_id: str) -> StoredItem:
    load(tx, owner, conversation_id)
    return stored_items.load_items(tx, [_require_item(tx, conversation_id, item_id)])[0]


def delete_item(tx: Transaction, owner: str, conversation_id: str, item_id: str) -> StoredConversation:
    tx.backend.lock_removals(tx.connection)
    _touch_or_raise(tx, owner, conversation_id)
    row = _require_item(tx, conversation_id, item_id)
    tx.delete(conversation_items, (_members.conversation_id == conversation_id) & (_members.id == item_id))
    stored_items.release_documents(tx, [row.document])
    return load(tx, owner, conversation_id)


def _is_own_and_unexpired(tx: Transaction, owner: str, conversation_id: str) -> Any:
    if not is_id(conversation_id):
        return False
    own = (conversations.c.id == conversation_id) & (conversations.c.owner == owner)
    return own & (conversations.c.written_at >= tx.oldest_conversation)


def _touch_or_raise(tx: Transaction, owner: str, conversation_id: str) -> Row[Any]:
    row = touch(tx, owner, conversation_id)
    if row is None:
        raise not_found("conversation", conversation_id)
    return row


def _require_item(tx: Transaction, conversation_id: str, item_id: str, param: str | None = None) -> Row[Any]:
    if is_id(item_id) and (
        row := tx.execute(select_items(conversation_id).where(_members.id == item_id)).first()
    ):
        return row
    raise not_found("item of this conversation", item_id, param)
