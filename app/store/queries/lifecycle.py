"""Writing a response: its beginning, its progress and its end.

An unfinished response has a lease, which the front-end that runs it keeps renewing. It can end in several
ways at once: it finishes, a client cancels it through another replica, or its front-end is taken for dead.
Each of these first deletes the lease, and only the one that succeeds goes on.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Raw, json
from sqlalchemy import Row, bindparam, delete, select, update

from app.errors import ApiError
from app.json_types import JsonObject
from app.store import tables
from app.store.database.prepared import Prepared
from app.store.database.transaction import ROW_BYTES, Transaction, in_chunks
from app.store.queries import conversations, documents, events, histories, removal
from app.store.queries.responses import require
from app.store.records import Prompted, StoredItem, not_found
from app.store.tables import leases, long_settings, responses

# A setting whose JSON is longer than this is kept as a document, which responses share.
_LONG_SETTING = 512
_LOST = "The server stopped, or lost its store, before this response was finished."
_OUTCOME_FIELDS = events.CHANGING - {"status", "output"}

_TAKE_LEASE = Prepared(
    delete(leases).where(leases.c.response_id == bindparam("response_id")).returning(leases.c.renewals)
)
_RENEW = (
    update(leases)
    .where(leases.c.response_id.in_(bindparam("ids")))
    .values(renewals=leases.c.renewals + 1)
    .returning(leases.c.response_id)
)
_START = (
    update(responses)
    .where(responses.c.id.in_(bindparam("ids")), responses.c.status == "queued")
    .values(status="in_progress")
)
_END = Prepared(
    update(responses)
    .where(responses.c.id == bindparam("response_id"))
    .values(
        {name: bindparam(name) for name in ("status", "written_at", "last_item", "output_count", "outcome")}
    )
    .values(size=responses.c.size + bindparam("growth"))
)


class Begun(NamedTuple):
    """The columns of an unfinished response that its end builds on."""

    id: str
    owner: str
    last_item: str | None
    outcome: str


def begin(tx: Transaction, owner: str, response: JsonObject, prompted: Prompted, frames: bytes) -> Begun:
    begun = Begun(response["id"], owner, _save_input(tx, owner, prompted), _outcome(response))
    settings, long = _settings(response)
    row = {
        **begun._asdict(),
        "status": response["status"],
        "background": response["background"],
        "written_at": tx.now,
        "output_count": 0,
        "size": len((settings + begun.outcome).encode()),
        "settings": settings,
    }
    tx.insert(responses, [row])
    long_rows = [
        {"response_id": begun.id, "name": name, "document": documents.save_repeated(tx, owner, text)}
        for name, text in long.items()
    ]
    tx.insert(long_settings, long_rows)
    tx.insert(leases, [{"response_id": begun.id, "renewals": 0}])
    tx.insert(tables.events, events.rows_for_frames(begun.id, frames))
    removal.make_room(tx)
    return begun


def _settings(response: JsonObject) -> tuple[str, dict[str, str]]:
    """The JSON of an object of the short settings, and that of each long one by its name."""
    short, long = {}, {}
    for name, value in response.items():
        if name in events.CHANGING:
            continue
        text = json.encode(value)
        if len(text) > _LONG_SETTING:
            long[name] = text.decode()
        else:
            short[name] = Raw(text)
    return json.encode(short).decode(), long


def _save_input(tx: Transaction, owner: str, prompted: Prompted) -> str | None:
    last = prompted.recalled.last_item
    if last is None:
        whole = [*prompted.recalled.earlier, *prompted.input]
        return histories.extend(tx, owner, None, whole, prompted.digests)
    if not histories.has_item(tx, last):
        message = "The previous response has just been deleted, or has expired."
        raise ApiError(message, param="previous_response_id", code="previous_response_not_found", status=404)
    return histories.extend(tx, owner, last, prompted.input)


def advance(tx: Transaction, runs_of_frames: Mapping[str, Sequence[bytes]]) -> set[str]:
    """Renew the leases of these responses, and log their frames. Returns those that are still unfinished."""
    held: set[str] = set()
    for chunk in in_chunks(list(runs_of_frames)):
        held.update(tx.execute(_RENEW, {"ids": chunk}).scalars())
    writing = [response_id for response_id in held if runs_of_frames[response_id]]
    rows = []
    for response_id in writing:
        for frames in runs_of_frames[response_id]:
            rows += events.rows_for_frames(response_id, frames)
    tx.insert(tables.events, rows)
    for chunk in in_chunks(writing):
        tx.execute(_START, {"ids": chunk})
    return held


def finish(tx: Transaction, begun: Begun, response: JsonObject, prompted: Prompted, frames: bytes) -> None:
    """Raises `ApiError` if it has been ended in another way. One that has been deleted stays deleted."""
    if _take_lease(tx, begun.id):
        _end(tx, begun, response)
        tx.insert(tables.events, events.rows_for_frames(begun.id, frames))
        add_to_conversation(tx, begun.owner, response, prompted)
        return
    row = _row(tx, begun.id)
    # With the same status, an earlier attempt was committed, though its answer was lost.
    if row and row.status != response["status"]:
        message = "The store was out of reach for so long that the response was given up. Try again."
        raise ApiError(message, code="store_unavailable", status=503, retry_after=1)


def add_to_conversation(tx: Transaction, owner: str, response: JsonObject, prompted: Prompted) -> None:
    """A turn that failed or was cancelled adds nothing, so that the client can send it again."""
    if not prompted.conversation_id or response["status"] not in ("completed", "incomplete"):
        return
    if conversations.touch(tx, owner, prompted.conversation_id):
        conversations.append(tx, owner, prompted.conversation_id, [*prompted.input, *_output_items(response)])


def cancel(tx: Transaction, owner: str, response_id: str) -> None:
    if not require(tx, owner, response_id).background:
        raise ApiError("Only a response made with background: true can be cancelled.")
    if _take_lease(tx, response_id):
        _end_from_outside(tx, response_id, "cancelled", None)


def fail_orphan(tx: Transaction, response_id: str, renewals: int) -> bool:
    """Fail a response unless its lease has been renewed after all. Returns whether it did."""
    if not tx.delete(leases, (leases.c.response_id == response_id) & (leases.c.renewals == renewals)):
        return False
    _end_from_outside(tx, response_id, "failed", {"code": "server_error", "message": _LOST})
    return True


def _end_from_outside(tx: Transaction, response_id: str, status: str, error: JsonObject | None) -> None:
    """Without the front-end that ran it, all that is known of its output is in the log."""
    row = _row(tx, response_id)
    if row is None:
        raise not_found("response", response_id)
    output = events.finished_items(tx, response_id)
    response = json.decode(row.outcome) | {"status": status, "error": error, "output": output}
    _end(tx, Begun(row.id, row.owner, row.last_item, row.outcome), response)
    if not row.background:
        return
    # OpenAI's SDK has no event for a cancelled response.
    closing: list[JsonObject] = [{"type": "response.incomplete", "response": response}]
    if error:
        flat = error | {"param": None}
        closing = [
            {"type": "error", **flat, "error": flat | {"type": "server_error"}},
            {"type": "response.failed", "response": response},
        ]
    numbered = enumerate(closing, start=events.next_number(tx, response_id))
    lines = [json.encode(event | {"sequence_number": number}) for number, event in numbered]
    tx.insert(tables.events, events.rows_for(response_id, lines))


def _end(tx: Transaction, begun: Begun, response: JsonObject) -> None:
    outcome = _outcome(response)
    growth = len(outcome.encode()) - len(begun.outcome.encode())
    tx.run(
        _END,
        response_id=begun.id,
        status=response["status"],
        written_at=tx.now,
        last_item=histories.extend(tx, begun.owner, begun.last_item, _output_items(response)),
        output_count=len(response["output"]),
        outcome=outcome,
        growth=growth,
    )
    tx.added_bytes += growth


def _take_lease(tx: Transaction, response_id: str) -> bool:
    if not tx.run(_TAKE_LEASE, response_id=response_id):
        return False
    tx.added_bytes -= ROW_BYTES
    return True


def _row(tx: Transaction, response_id: str) -> Row[Any] | None:
    return tx.execute(select(responses).where(responses.c.id == response_id)).first()


def _output_items(response: JsonObject) -> list[StoredItem]:
    return [StoredItem(item["id"], json.encode(item).decode()) for item in response["output"]]


def _outcome(response: JsonObject) -> str:
    return json.encode({name: value for name, value in response.items() if name in _OUTCOME_FIELDS}).decode()
