"""Loads what a request refers to: a previous response's history, a conversation, single items."""

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from sqlalchemy import Row, select

from app import work
from app.cache import SharedCache, decoded_size
from app.errors import ApiError
from app.json_types import count_marks
from app.store import tables
from app.store.database.transaction import Transaction, in_chunks
from app.store.queries import conversations, responses, stored_items
from app.store.records import (
    ITEM_MEMORY,
    SECRET_ID,
    UNFINISHED,
    ContextQuery,
    StoredContext,
    StoredItem,
    is_id,
    not_found,
)
from app.store.tables import conversation_items, items

# How far back from its end a history is searched for one that was loaded lately. Few turns add more.
_NEAR_ITEMS = 16


class HistoryKey(NamedTuple):
    """What identifies a history in the cache. It comes from the row of its last item.

    The digest covers the owner and every item, but not the ids that the store made for them. Those change
    only if the history is removed and stored anew, and then so does the time.
    """

    digest: str
    written_at: float


class History(NamedTuple):
    """A history's items, as the cache holds them."""

    key: HistoryKey | None = None
    items: Sequence[StoredItem] = ()
    # In bytes: of the items' JSON, and of all that they hold in memory.
    size: int = 0
    memory: int = 0


class RecentHistories:
    """The histories that this front-end has loaded lately, so that a turn loads only its new items.

    An entry is found only by a row that has just been read, for a response whose owner has been checked. So
    nothing that is deleted, has expired or is another key's comes out of here, whatever other replicas do.

    Fast path: this saves 26% of the CPU time of a turn with `previous_response_id`.
    """

    def __init__(self) -> None:
        self._cache = SharedCache[History]()

    def find(self, key: HistoryKey) -> History | None:
        return self._cache.get(key)

    def keep(self, key: HistoryKey, beginning: History, rest: Sequence[StoredItem], size: int) -> None:
        """Cache `beginning` with `rest` after it, in place of `beginning`. `size` is that of the whole."""
        memory = beginning.memory + sum(
            decoded_size(item.json, count_marks(item.prompt_json)) + ITEM_MEMORY for item in rest
        )
        history = History(key, [*beginning.items, *rest], size, memory)
        self._cache.put(key, history, memory, replaces=beginning.key)


def load_context(tx: Transaction, owner: str, query: ContextQuery, recent: RecentHistories) -> StoredContext:
    """Load the earlier items and the referenced ones that `query` asks for.

    Raises a 404 for one that isn't there, and a 413 before it loads more than the query allows.
    """
    # The earlier items are those of `cached`, and then those of `rows`, which have yet to be loaded.
    cached = History()
    rows: Sequence[Row[Any]] = []
    last_item, key, param = None, None, "input"
    if query.previous_response_id:
        param = "previous_response_id"
        last_item = _last_item_of(tx, owner, query.previous_response_id)
        if last_item:
            key, cached, rows = _find_history(tx, last_item, query.max_items + 1, recent)
    elif query.conversation_id:
        param = "conversation"
        conversations.load(tx, owner, query.conversation_id, param)
        if query.needs_history:
            listing = conversations.select_items(query.conversation_id).order_by(
                conversation_items.c.position
            )
            rows = tx.execute(listing.limit(query.max_items + 1)).all()
    earlier_size = cached.size + sum(row.size for row in rows)
    _check_limit(len(cached.items) + len(rows), query.max_items, "items", param)
    _check_limit(earlier_size, query.max_bytes, "bytes", param)
    stored_items.reserve_memory(cached.size)
    loaded = stored_items.load_items(tx, rows)
    earlier = [*cached.items, *loaded]

    referenced = _referenced(tx, owner, query, earlier, query.max_bytes - earlier_size, param)
    if key:
        recent.keep(key, cached, loaded, earlier_size)
    size = earlier_size + sum(len(item.json) for item in referenced.values())
    return StoredContext(earlier, last_item, referenced, size)


def _last_item_of(tx: Transaction, owner: str, response_id: str) -> str | None:
    """The digest of the last item in a finished response's history. None if that is empty."""
    row = responses.find(tx, owner, response_id)
    if row is None:
        raise not_found("response", response_id, "previous_response_id", "previous_response_not_found")
    if row.status in UNFINISHED:
        message = f"The previous response is still {row.status}. Wait for it to end, or cancel it."
        raise ApiError(message, param="previous_response_id")
    return row.last_item


def _find_history(
    tx: Transaction, last_item: str, max_items: int, recent: RecentHistories
) -> tuple[HistoryKey, History, Sequence[Row[Any]]]:
    """Look up the history that ends at `last_item`.

    Returns its key, its cached beginning (perhaps empty), and the rows of up to `max_items` later items.
    """
    rows = stored_items.walk_history(tx, last_item, min(_NEAR_ITEMS, max_items))
    keys = [HistoryKey(row.digest, row.written_at) for row in rows]
    for at in reversed(range(len(rows))):
        if cached := recent.find(keys[at]):
            return keys[-1], cached, rows[at + 1 :]
    if len(rows) == _NEAR_ITEMS:
        rows = stored_items.walk_history(tx, last_item, max_items)
    return keys[-1], History(), rows


def _referenced(
    tx: Transaction,
    owner: str,
    query: ContextQuery,
    earlier: Sequence[StoredItem],
    max_bytes: int,
    param: str,
) -> dict[str, StoredItem]:
    """Load the items that references name, by their place in the request.

    An id is looked for in the request's own chain or conversation first.
    """
    references = query.references | query.optional_references
    if not references:
        return {}
    ids = set(filter(is_id, references.values()))
    found = {item.id: item for item in earlier if item.id in ids}
    rows: dict[str, Row[Any]] = {}
    if query.conversation_id and not query.needs_history:
        for chunk in in_chunks(list(ids)):
            listing = conversations.select_items(query.conversation_id).where(
                conversation_items.c.id.in_(chunk)
            )
            rows |= {row.id: row for row in tx.execute(listing)}
    rows |= _originals(tx, owner, ids - found.keys() - rows.keys())
    sizes = {item.id: len(item.json) for item in found.values()} | {row.id: row.size for row in rows.values()}
    for place, item_id in query.references.items():
        if item_id not in sizes:
            raise not_found("item", item_id, place)
    _check_limit(sum(sizes.get(item_id, 0) for item_id in references.values()), max_bytes, "bytes", param)
    found |= {item.id: item for item in stored_items.load_items(tx, list(rows.values()))}
    referenced = {place: found[item_id] for place, item_id in references.items() if item_id in found}
    # An item is loaded once, but each reference to it may become a copy.
    work.reserve(sum(len(item.json) for item in referenced.values()) - sum(sizes.values()))
    return referenced


def _originals(tx: Transaction, owner: str, ids: Set[str]) -> dict[str, Row[Any]]:
    """The rows of the items for which the server made these ids.

    No other row may match, since clients that share a key could choose each other's ids.
    """
    found: dict[str, Row[Any]] = {}
    members, holders = conversation_items.c, tables.conversations.c
    for chunk in in_chunks(list(filter(SECRET_ID.fullmatch, ids))):
        in_histories = select(items.c.id, items.c.document, stored_items.size_of(items.c.document)).where(
            items.c.id.in_(chunk), items.c.is_original, items.c.owner == owner
        )
        in_conversations = (
            select(members.id, members.document, stored_items.size_of(members.document))
            .join_from(conversation_items, tables.conversations)
            .where(members.id.in_(chunk), members.is_original)
            .where(holders.owner == owner, holders.written_at >= tx.oldest_conversation)
        )
        found |= {row.id: row for row in (*tx.execute(in_histories), *tx.execute(in_conversations))}
    return found


def _check_limit(count: int, limit: int, what: str, param: str) -> None:
    if count > limit:
        message = f"With the stored items, this request has more {what} than a request may have."
        raise ApiError(
            f"{message} Begin a shorter history.", param=param, code="request_too_large", status=413
        )
