"""Reading a stored response."""

from typing import Any

from msgspec import Raw
from sqlalchemy import Row, bindparam, or_, select

from app import work
from app.errors import ApiError
from app.json_types import JsonObject
from app.store import tables
from app.store.database.prepared import Prepared
from app.store.database.transaction import Transaction
from app.store.queries import documents
from app.store.records import UNFINISHED, ItemPage, Paging, is_id, not_found, read_fields
from app.store.tables import long_settings, responses

_IS_UNFINISHED = or_(*(responses.c.status == status for status in UNFINISHED))
_FIND = Prepared(
    select(responses).where(
        responses.c.id == bindparam("id"),
        responses.c.owner == bindparam("owner"),
        (responses.c.written_at >= bindparam("oldest_kept")) | _IS_UNFINISHED,
    )
)


def find(tx: Transaction, owner: str, response_id: str) -> Row[Any] | None:
    if not is_id(response_id):
        return None
    rows = tx.run(_FIND, id=response_id, owner=owner, oldest_kept=tx.oldest_response)
    return rows[0] if rows else None


def require(tx: Transaction, owner: str, response_id: str) -> Row[Any]:
    row = find(tx, owner, response_id)
    if row is None:
        raise not_found("response", response_id)
    return row


def load(tx: Transaction, owner: str, response_id: str) -> JsonObject:
    """The response, for msgspec to encode."""
    row = require(tx, owner, response_id)
    output = documents.load_items(tx, documents.walk_history(tx, row.last_item, row.output_count))
    changing = {"status": row.status, "output": [Raw(item.json) for item in output]}
    return {**_settings(tx, row), **changing, **read_fields(row.outcome)}


def settings_for_events(tx: Transaction, owner: str, response_id: str) -> JsonObject:
    """The fields that the events in the log leave out of their `response`."""
    row = require(tx, owner, response_id)
    if not row.background:
        raise ApiError("Only a response made with background: true can be streamed again.", param="stream")
    return _settings(tx, row)


def input_page(tx: Transaction, owner: str, response_id: str, paging: Paging) -> ItemPage:
    row = require(tx, owner, response_id)
    rows = list(documents.walk_history(tx, row.last_item))
    del rows[len(rows) - row.output_count :]
    if paging.order == "desc":
        rows.reverse()
    if paging.after:
        places = {each.id: at for at, each in enumerate(rows)}
        if paging.after not in places:
            raise not_found("input item of this response", paging.after, "after")
        rows = rows[places[paging.after] + 1 :]
    return documents.load_page(tx, rows, paging)


def _settings(tx: Transaction, row: Row[Any]) -> JsonObject:
    texts = tables.documents.c
    query = select(long_settings.c.name).join(tables.documents).where(long_settings.c.response_id == row.id)
    work.reserve(sum(size for _, size in tx.execute(query.add_columns(texts.size))))
    long = tx.execute(query.add_columns(texts.json).order_by(long_settings.c.name))
    return read_fields(row.settings) | {name: Raw(text) for name, text in long}
