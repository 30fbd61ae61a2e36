"""Changes to how uvicorn answers one request, for the clients that need them."""

from typing import Any

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from app.api.http.frame_writers import SLICE_BYTES


def without_chunks(cycle: RequestResponseCycle) -> None:
    """HTTP/1.0 has no chunks and no 100: a body of unknown length ends when the connection closes.

    uvicorn closes it, but writes a body unframed only within a length that it expects.
    """
    send = cycle.send
    cycle.waiting_for_100_continue = False
    cycle.chunked_encoding = False

    async def send_unframed(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.send = send_unframed  # type: ignore[method-assign]


def in_slices(cycle: RequestResponseCycle) -> None:
    """Hand a large body to the transport slice by slice, as the client reads it.

    So a request lasts, and counts against the limits, for as long as its response takes memory. And a TLS
    transport passes all of a write to the one beneath it, where nothing shows how much has been read.
    """
    send = cycle.send

    async def send_slices(message: Any) -> None:
        body = message.get("body", b"")
        last = max(len(body) - 1, 0) // SLICE_BYTES * SLICE_BYTES
        for start in range(0, last, SLICE_BYTES):
            await send(message | {"body": body[start : start + SLICE_BYTES], "more_body": True})
        await send(message | {"body": body[last:]} if last else message)

    cycle.send = send_slices  # type: ignore[method-assign]


def close_if_refused_unread(cycle: RequestResponseCycle) -> None:
    """A client that gets a refusal in place of its 100 may never send the body that it declared.

    Its next request would then be read as that body, so the connection is not kept.
    """
    send = cycle.send

    async def send_and_close(message: Any) -> None:
        if cycle.waiting_for_100_continue and cycle.more_body and not cycle.body:
            cycle.keep_alive = False
        await send(message)

    cycle.send = send_and_close  # type: ignore[method-assign]
