"""Receives a request's JSON body, within the stated limits."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Message

from app.api.http.context import context_of, service_of
from app.api.http.parsing import Body, parse
from app.errors import ApiError
from app.generation.admission import BodyTicket

Result = TypeVar("Result")

# Work on a larger body would hold up every stream, so it runs in a thread.
_INLINE_BYTES = 2**18


async def read_body(request: Request, model: type[Body], *, may_be_empty: bool = False) -> Body:
    data = await receive_body(request)
    if may_be_empty and not data:
        data = b"{}"
    return await work_on_body(request, lambda: parse(data, model, context_of(request.scope).headers))


async def read_body_twice(request: Request, model: type[Body]) -> tuple[Body, Request]:
    """Also returns a request from which the same body can be read again."""
    data = await receive_body(request)
    context = context_of(request.scope)
    body = await work_on_body(request, lambda: parse(data, model, context.headers))

    async def receive() -> Message:
        return {"type": "http.request", "body": data}

    context.release_body()
    return body, Request(request.scope, receive)


def count_as_body(request: Request, size: int) -> None:
    """For what the server adds to a body that it has read. Raises a 503 if there is no room."""
    context = context_of(request.scope)
    assert context.body_ticket
    context.caller.body_bytes += size
    context.body_ticket.add(size)


async def work_on_body(request: Request, work: Callable[[], Result]) -> Result:
    """Run `work`, whose time grows with the size of the request's body."""
    if context_of(request.scope).caller.body_bytes > _INLINE_BYTES:
        return await asyncio.to_thread(work)
    return work()


async def receive_body(request: Request) -> bytes:
    """The body counts against admission from its first byte, until `RequestContext.release_body`."""
    context, service = context_of(request.scope), service_of(request)
    limit = service.settings.max_body_bytes
    context.body_ticket = ticket = BodyTicket(service.admission)
    if int(context.headers.get(b"content-length", 0)) > limit:
        raise _too_large(limit)
    pieces, size = [], 0
    while True:
        message = await request.receive()
        if message["type"] != "http.request":
            raise ApiError("The client left before its request was complete.", code="client_left", status=499)
        pieces.append(message.get("body", b""))
        size += len(pieces[-1])
        if size > limit:
            raise _too_large(limit)
        ticket.add(len(pieces[-1]))
        if not message.get("more_body"):
            context.caller.body_bytes = size
            return b"".join(pieces)


def _too_large(limit: int) -> ApiError:
    return ApiError(f"The request body exceeds {limit} bytes.", code="request_too_large", status=413)
