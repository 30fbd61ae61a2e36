"""The items that responses have read and written, as one tree, and the documents that hold their JSON.

An item's row names the item before it, and its digest covers all that came before. A history is therefore
known by the digest of its last item, and a turn adds only its new items. That holds whether the client names
a previous response, uses a conversation, or sends everything again.

Items belong to no single response. One stays for as long as it is in the history of any, so a chain is whole
even when its earlier responses have been deleted or have expired.

A document is a JSON text, kept once for its owner and found by its digest.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Integer, Row, bindparam, exists, func, literal_column, select

from app import work
from app.store.database.sql_backend import InList, Prepared
from app.store.database.transaction import FEW_ROWS, Transaction, in_chunks
from app.store.records import ItemPage, Paging, StoredItem, digest_of, digests_after, secret_id
from app.store.tables import conversation_items, documents, items, long_settings, responses

_REFERRERS = (items, long_settings, conversation_items)
# Above this size in all, texts are sent to the database only if they are new and may fit.
_LONG_BYTES = 2**16
_FIND_DOCUMENT = Prepared(select(documents.c.size).where(documents.c.digest == bindparam("digest")))
_TEXTS = select(documents.c.digest, documents.c.json)
_FEW_DIGESTS = InList(8)
_FEW_TEXTS = Prepared(_TEXTS.where(documents.c.digest.in_(_FEW_DIGESTS.parameters)))

_FIRST_DEPTH = literal_column("1", Integer).label("depth")
_HAS_ITEM = Prepared(select(items.c.id).where(items.c.digest == bindparam("digest")))
# How many of a history's last items one query looks for. Few turns add more.
_TAIL = InList(12)
_COUNT_IN_TAIL = Prepared(select(func.count()).where(items.c.digest.in_(_TAIL.parameters)))


def size_of(digest: Any) -> Any:
    """A column with a document's size, by which what is too large is refused before it is loaded."""
    return select(documents.c.size).where(documents.c.digest == digest).scalar_subquery().label("size")


def reserve_memory(size: int) -> None:
    """Reserve memory for texts about to be loaded, and what is made of them. Raises a 503 without room."""
    work.reserve(2 * size)


def load_items(tx: Transaction, rows: Sequence[Row[Any]]) -> list[StoredItem]:
    """Load the items whose `id`, `document` and `size` are in `rows`."""
    reserve_memory(sum(row.size for row in rows))
    texts: dict[str, bytes] = {}
    for chunk in in_chunks(list({row.document for row in rows})):
        if len(chunk) <= _FEW_DIGESTS.length:
            texts.update(tx.run(_FEW_TEXTS, **_FEW_DIGESTS.filled_with(chunk)))
        else:
            texts.update(tx.execute(_TEXTS.where(documents.c.digest.in_(chunk))).all())
    return [StoredItem(row.id, texts[row.document]) for row in rows]


def load_page(tx: Transaction, rows: Sequence[Row[Any]], paging: Paging) -> ItemPage:
    """Load as many of the first `rows` as fit in a page."""
    count = size = 0
    for row in rows[: paging.limit]:
        size += row.size
        if count and size > paging.max_bytes:
            break
        count += 1
    return ItemPage(load_items(tx, rows[:count]), has_more=count < len(rows))


def save_documents(tx: Transaction, owner: str, texts: Sequence[bytes]) -> list[str]:
    """Store the texts that the owner lacks. Returns the digests of all."""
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


def save_repeated_document(tx: Transaction, owner: str, text: bytes) -> str:
    """Store a long text that is probably there already, in which case it isn't sent. Returns its digest."""
    digest = digest_of(owner, text)
    if not tx.run(_FIND_DOCUMENT, digest=digest):
        save_documents(tx, owner, [text])
    return digest


def _refuse_early(tx: Transaction, owner: str, size: int) -> None:
    """Raise `StoreFull` before writing what can't fit: an undone write has used the disk all the same."""
    if tx.must_fit and size:
        usage = tx.usage(owner)
        if size > (tx.limits.share if tx.limits.evicts else usage.room):
            raise tx.limits.refusal(usage.own + size)


def release_documents(tx: Transaction, digests: Iterable[str]) -> None:
    """Remove those of the documents that nothing refers to any more."""
    for chunk in in_chunks(list(set(digests))):
        condition: Any = documents.c.digest.in_(chunk)
        for table in _REFERRERS:
            condition &= ~exists().where(table.c.document == documents.c.digest)
        tx.delete(documents, condition)


def extend_history(
    tx: Transaction,
    owner: str,
    last: str | None,
    added: Sequence[StoredItem],
    *,
    are_copies: bool = False,
) -> str | None:
    """Put items after the one whose digest is `last`. Returns the digest of the new last item.

    They `are_copies` if a conversation gets them too, so that no reference finds them once they are deleted
    there.
    """
    digests = digests_after(last or owner, added)
    present = _count_present(tx, digests)
    if present:
        last = digests[present - 1]
    new = added[present:]
    saved = save_documents(tx, owner, [item.json for item in new])
    rows = []
    for item, digest, document in zip(new, digests[present:], saved, strict=True):
        row = {"digest": digest, "parent": last, "owner": owner, "document": document, "written_at": tx.now}
        is_original = not are_copies and (item.is_original or not item.id)
        rows.append(row | {"id": item.id or secret_id(item.id_prefix), "is_original": is_original})
        last = digest
    tx.insert(items, rows)
    return last


def has_item(tx: Transaction, digest: str) -> bool:
    return bool(tx.run(_HAS_ITEM, digest=digest))


def _count_present(tx: Transaction, digests: list[str]) -> int:
    """How many of the first items needn't be written. If an item is there, so are all before it."""
    if len(digests) <= FEW_ROWS:
        return 0  # Writing them again does no harm, and costs less than asking.
    tail_start = max(len(digests) - _TAIL.length, 0)
    ((found,),) = tx.run(_COUNT_IN_TAIL, **_TAIL.filled_with(digests[tail_start:]))
    if found:
        return tail_start + found
    return bisect_left(digests, True, hi=tail_start, key=lambda digest: not has_item(tx, digest))


def _parent_of(digest: Any) -> Any:
    """A subquery for an item's parent. With a join, PostgreSQL may scan the table at every step of a walk."""
    child = items.alias()
    return select(child.c.parent).where(child.c.digest == digest).correlate_except(child).scalar_subquery()


def _walk_query() -> Any:
    first = select(items.c.digest, _FIRST_DEPTH)
    path = first.where(items.c.digest == bindparam("last")).cte("walk", recursive=True)
    further = select(_parent_of(path.c.digest), path.c.depth + 1)
    path = path.union_all(further.where(path.c.digest.is_not(None), path.c.depth < bindparam("max_items")))
    size = size_of(items.c.document)
    listed = select(items.c.id, items.c.document, size, items.c.digest, items.c.written_at)
    return listed.join_from(path, items, items.c.digest == path.c.digest).order_by(path.c.depth.desc())


_WALK = Prepared(_walk_query())


def walk_history(tx: Transaction, last: str | None, max_items: int = 2**31 - 1) -> Sequence[Row[Any]]:
    """The rows of a history's last `max_items` items, in order, each with its `size`. It takes one query."""
    if last is None or max_items == 0:
        return []
    return tx.run(_WALK, last=last, max_items=max_items)


def _unused_query() -> Any:
    """A query for the end of a history, back to where another history branches off or ends."""

    def is_unused(digest: Any, except_child: Any) -> Any:
        child = items.alias()
        other_child = exists().where(child.c.parent == digest, child.c.digest != except_child)
        ending_here = exists().where(responses.c.last_item == digest)
        return ~other_child.correlate_except(child) & ~ending_here.correlate_except(responses)

    last = items.alias()
    first = select(last.c.digest, last.c.parent, _FIRST_DEPTH).where(last.c.digest == bindparam("last"))
    unused = first.where(is_unused(last.c.digest, "")).cte("unused", recursive=True)
    further = select(unused.c.parent, _parent_of(unused.c.parent), unused.c.depth + 1)
    further = further.where(unused.c.parent.is_not(None), is_unused(unused.c.parent, unused.c.digest))
    unused = unused.union_all(further)
    return select(unused.c.digest).order_by(unused.c.depth)


_UNUSED = _unused_query()


def release_history(tx: Transaction, last: str) -> list[str]:
    """Remove what only the history that ended at `last` has needed. Returns those items' documents."""
    released = []
    # The last item comes first, so no chunk leaves a child without its parent.
    for chunk in in_chunks(tx.execute(_UNUSED, {"last": last}).scalars().all()):
        released += [row.document for row in tx.delete(items, items.c.digest.in_(chunk), items.c.document)]
    return released
