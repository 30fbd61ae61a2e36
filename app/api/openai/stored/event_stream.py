"""The events of a background response, streamed from the store."""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Raw
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.api.http.context import context_of, service_of
from app.api.http.errors import openai_error
from app.api.http.frames import watching_client
from app.api.replies.encoder import encode, sse
from app.api.replies.stream import KEEP_ALIVE, STREAM_HEADERS, escape_line_separators
from app.errors import ApiError
from app.json_types import JsonObject
from app.store.records import Cursor, read_fields, read_head

if TYPE_CHECKING:
    from app.store.store import Store


class StoredEventStream(Response):
    """A client that reads slowly, or leaves, has no effect on the response."""

    def __init__(
        self, request: Request, store: "Store", cursor: Cursor, settings: JsonObject, headers: dict[str, str]
    ) -> None:
        """`settings` are the fields that the store leaves out of each event's `response`."""
        self.background = None
        self._keep_alive_seconds = service_of(request).settings.sse_keep_alive_interval or float("inf")
        self._store = store
        self._cursor = cursor
        self._settings = settings
        self._header_list = [
            *STREAM_HEADERS,
            *((name.encode(), text.encode()) for name, text in headers.items()),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client_left = asyncio.Event()
        with watching_client(scope, client_left.set):
            await send({"type": "http.response.start", "status": 200, "headers": self._header_list})
            last_write, ended = monotonic(), False
            while not ended and not client_left.is_set():
                frames, ended = await self._next_frames(scope)
                if frames or ended or monotonic() - last_write >= self._keep_alive_seconds:
                    body = frames if frames or ended else KEEP_ALIVE
                    await send({"type": "http.response.body", "body": body, "more_body": not ended})
                    last_write = monotonic()

    async def _next_frames(self, scope: Scope) -> tuple[bytes, bool]:
        """Also returns whether they are the last."""
        try:
            events, ended = await self._store.events(self._cursor)
        except ApiError as error:
            context_of(scope).error = error
            return self._interruption(error), True
        self._cursor = self._cursor._replace(after=self._cursor.after + len(events))
        return escape_line_separators(b"".join(map(self._frame, events))), ended

    def _frame(self, event: str) -> bytes:
        head = read_head(event)
        if not head.has_response:
            return sse(Raw(event), head.type)
        fields = read_fields(event)
        response = self._settings | read_fields(fields["response"])
        return sse(fields | {"response": Raw(encode(response))}, head.type)

    def _interruption(self, error: ApiError) -> bytes:
        """The stream has failed, but the response may not have.

        So this event is no part of it, and repeats the last number. That is where the client must resume.
        """
        flat = {"code": error.code, "message": error.message, "param": error.param}
        event = {"type": "error", **flat, **openai_error(error), "sequence_number": self._cursor.after}
        return escape_line_separators(sse(event, "error"))
