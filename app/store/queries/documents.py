"""JSON texts, each kept once for its owner and found by its digest."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Row, bindparam, exists, select

from app import work
from app.store.database.prepared import InList, Prepared
from app.store.database.transaction import Transaction, in_chunks
from app.store.records import ItemPage, Paging, StoredItem, digest_of
from app.store.tables import conversation_items, documents, items, long_settings

_REFERRERS = (items, long_settings, conversation_items)
# Texts of this size in all are sent to the database only if they are new, and may fit.
_LONG_BYTES = 2**16
_FIND = Prepared(select(documents.c.size).where(documents.c.digest == bindparam("digest")))
_TEXTS = select(documents.c.digest, documents.c.json)
_FEW = InList(8)
_FEW_TEXTS = Prepared(_TEXTS.where(documents.c.digest.in_(_FEW.parameters)))


def save_documents(tx: Transaction, owner: str, texts: Sequence[bytes]) -> list[str]:
    """Returns their digests."""
    digests = [digest_of(owner, text) for text in texts]
    new = dict(zip(digests, texts, strict=True))
    if sum(map(len, new.values())) > _LONG_BYTES:
        for chunk in in_chunks(list(new)):
            for digest in tx.execute(
                select(documents.c.digest).where(documents.c.digest.in_(chunk))
            ).scalars():
                del new[digest]
        _refuse_early(tx, owner, sum(map(len, new.values())))
    # In one order everywhere, so that two writers of the same documents don't deadlock.
    tx.insert(documents, [{"digest": key, "size": len(new[key]), "json": new[key]} for key in sorted(new)])
    return digests


def save_repeated(tx: Transaction, owner: str, text: bytes) -> str:
    """For a long text that is most likely there already, and then needn't be sent to the database."""
    digest = digest_of(owner, text)
    if not tx.run(_FIND, digest=digest):
        save_documents(tx, owner, [text])
    return digest


def _refuse_early(tx: Transaction, owner: str, size: int) -> None:
    """A write that is undone has taken room on the disk all the same."""
    if tx.must_fit and size:
        usage = tx.usage(owner)
        if size > (tx.limits.share if tx.limits.evicts else usage.room):
            raise tx.limits.refusal(usage.own + size)


def reserve(size: int) -> None:
    """Count texts that are about to be loaded, and what will be made of them. Raises a 503 without room."""
    work.reserve(2 * size)


def size_of(digest: Any) -> Any:
    """A column for a query that lists items. What is too large can then be refused before it is loaded."""
    return select(documents.c.size).where(documents.c.digest == digest).scalar_subquery().label("size")


def load_items(tx: Transaction, rows: Sequence[Row[Any]]) -> list[StoredItem]:
    """Each row has an item's `id`, `document` and `size`."""
    reserve(sum(row.size for row in rows))
    texts: dict[str, bytes] = {}
    for chunk in in_chunks(list({row.document for row in rows})):
        if len(chunk) <= _FEW.length:
            texts.update(tx.run(_FEW_TEXTS, **_FEW.filled_with(chunk)))
        else:
            texts.update(tx.execute(_TEXTS.where(documents.c.digest.in_(chunk))).all())
    return [StoredItem(row.id, texts[row.document]) for row in rows]


def load_page(tx: Transaction, rows: Sequence[Row[Any]], paging: Paging) -> ItemPage:
    """`rows` begin with the page."""
    count = size = 0
    for row in rows[: paging.limit]:
        size += row.size
        if count and size > paging.max_bytes:
            break
        count += 1
    return ItemPage(load_items(tx, rows[:count]), has_more=count < len(rows))


def release_documents(tx: Transaction, digests: Iterable[str]) -> None:
    """Remove those that nothing refers to any more."""
    for chunk in in_chunks(list(set(digests))):
        condition: Any = documents.c.digest.in_(chunk)
        for table in _REFERRERS:
            condition &= ~exists().where(table.c.document == documents.c.digest)
        tx.delete(documents, condition)
