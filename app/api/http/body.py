"""Receives a request's JSON body. The gate has the limits on its size."""

from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Message

from app.api.fields.history_builder import HistoryBody
from app.api.fields.parsing import Body, UndecodableBody, check_weight, parse
from app.api.fields.resent_bodies import parse_resent
from app.api.http.context import context_of, service_of
from app.errors import ApiError, client_left
from app.json_types import count_marks
from app.work import in_thread

Result = TypeVar("Result")
WithHistory = TypeVar("WithHistory", bound=HistoryBody)

# Work on a body with more bytes, or more brackets and commas, would hold up every stream.
_INLINE_BYTES = 2**18
_INLINE_MARKS = 2**13
# Some clients give their character set as a Content-Encoding.
_PLAIN_CODINGS = frozenset({b"", b"identity", b"chunked", b"utf-8", b"utf8"})


async def read_body(request: Request, model: type[Body], *, may_be_empty: bool = False) -> Body:
    data = await receive_body(request)
    if may_be_empty and not data:
        data = b"{}"
    return await _parse_body(request, lambda: parse(data, model))


async def read_resent_body(request: Request, model: type[WithHistory]) -> WithHistory:
    """Give what `read_body` gives, faster for a conversation that has been sent before."""
    data = await receive_body(request)
    cache_owner = context_of(request.scope).caller.key.cache_owner
    return await _parse_body(request, lambda: parse_resent(data, model, cache_owner))


async def read_body_twice(request: Request, model: type[Body]) -> tuple[Body, Request]:
    """Also returns a request from which the same body can be read again."""
    data = await receive_body(request)
    body = await _parse_body(request, lambda: parse(data, model))

    async def receive() -> Message:
        return {"type": "http.request", "body": data}

    return body, Request(request.scope, receive)


async def work_on_body(request: Request, work: Callable[[], Result]) -> Result:
    """Run `work`, whose time grows with the size of the request's body."""
    context = context_of(request.scope)
    if context.caller.body_bytes > _INLINE_BYTES or context.has_many_values:
        return await in_thread(work)
    return work()


async def receive_body(request: Request) -> bytes:
    """Raises a 413 if it would cost too much to decode."""
    data = b"".join(await _receive_pieces(request))
    if len(data) > _INLINE_BYTES:
        await in_thread(check_weight, data, service_of(request).settings.max_body_bytes)
    elif len(data) > _INLINE_MARKS:
        context_of(request.scope).has_many_values = count_marks(data) > _INLINE_MARKS
    return data


async def _parse_body(request: Request, work: Callable[[], Body]) -> Body:
    try:
        return await work_on_body(request, work)
    except UndecodableBody:
        # Not before, since a body that a proxy has unpacked may still have the header.
        _check_not_compressed(context_of(request.scope).headers)
        raise


def _check_not_compressed(headers: dict[bytes, bytes]) -> None:
    codings = b"%b,%b" % (headers.get(b"content-encoding", b""), headers.get(b"transfer-encoding", b""))
    if {coding.strip() for coding in codings.lower().split(b",")} - _PLAIN_CODINGS:
        message = "A compressed request body is not supported. Send plain JSON, with no Content-Encoding."
        raise ApiError(message, code="unsupported_encoding", status=415) from None


async def _receive_pieces(request: Request) -> list[bytes]:
    pieces = []
    while (message := await request.receive())["type"] == "http.request":
        pieces.append(message.get("body", b""))
        if not message.get("more_body"):
            return pieces
    raise client_left()
