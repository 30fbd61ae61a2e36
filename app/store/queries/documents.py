"""JSON texts, each kept once for its owner and found by its digest."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Row, bindparam, exists, select

from app.store.database.prepared import Prepared, Slots
from app.store.database.transaction import Transaction, in_chunks
from app.store.records import ItemPage, Paging, StoredItem, digest_of
from app.store.tables import conversation_items, documents, items, long_settings

_REFERRERS = (items, long_settings, conversation_items)
_FIND = Prepared(select(documents.c.size).where(documents.c.digest == bindparam("digest")))
_TEXTS = select(documents.c.digest, documents.c.json)
_FEW = Slots(8)
_FEW_TEXTS = Prepared(_TEXTS.where(documents.c.digest.in_(_FEW.parameters)))


def save(tx: Transaction, owner: str, texts: Sequence[str]) -> list[str]:
    """Returns their digests."""
    digests = [digest_of(owner, text) for text in texts]
    # In one order everywhere, so that two writers of the same documents don't deadlock.
    ordered = sorted(dict(zip(digests, texts, strict=True)).items())
    tx.insert(documents, [{"digest": key, "size": len(text.encode()), "json": text} for key, text in ordered])
    return digests


def save_repeated(tx: Transaction, owner: str, text: str) -> str:
    """For a long text that is most likely there already, and then needn't be sent to the database."""
    digest = digest_of(owner, text)
    if not tx.run(_FIND, digest=digest):
        save(tx, owner, [text])
    return digest


def size_of(digest: Any) -> Any:
    """A column for a query that lists items. What is too large can then be refused before it is loaded."""
    return select(documents.c.size).where(documents.c.digest == digest).scalar_subquery().label("size")


def load_items(tx: Transaction, rows: Sequence[Row[Any]]) -> list[StoredItem]:
    """Each row has an item's `id` and `document`."""
    texts: dict[str, str] = {}
    for chunk in in_chunks(list({row.document for row in rows})):
        if len(chunk) <= _FEW.length:
            texts.update(tx.run(_FEW_TEXTS, **_FEW.filled_with(chunk)))
        else:
            texts.update(tx.execute(_TEXTS.where(documents.c.digest.in_(chunk))).all())
    return [StoredItem(row.id, texts[row.document]) for row in rows]


def load_page(tx: Transaction, rows: Sequence[Row[Any]], paging: Paging) -> ItemPage:
    """`rows` begin with the page, and also have a `size`."""
    count = size = 0
    for row in rows[: paging.limit]:
        size += row.size
        if count and size > paging.most_bytes:
            break
        count += 1
    return ItemPage(load_items(tx, rows[:count]), has_more=count < len(rows))


def release(tx: Transaction, digests: Iterable[str]) -> None:
    """Remove those that nothing refers to any more."""
    for chunk in in_chunks(list(set(digests))):
        condition: Any = documents.c.digest.in_(chunk)
        for table in _REFERRERS:
            condition &= ~exists().where(table.c.document == documents.c.digest)
        tx.delete(documents, condition)
