"""The events of a background response, streamed from the store."""

import asyncio
import contextlib
from collections.abc import Iterator
from time import monotonic
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.api.http.context import context_of, service_of
from app.api.http.errors import openai_error
from app.api.http.frame_writers import watching_client
from app.api.replies.encoders import encode, sse
from app.api.replies.stream import KEEP_ALIVE, STREAM_HEADERS, escape_line_separators
from app.errors import ApiError
from app.json_types import JsonObject
from app.store.records import CHANGING, Cursor, NewEvents, event_type, has_response
from app.work import in_thread

if TYPE_CHECKING:
    from app.store.store import Store


_RESPONSE = b'"response":{'
_SLICE_BYTES = 2**18


class StoredEventStream(Response):
    """A client that reads slowly, or leaves, has no effect on the response. No event is decoded."""

    def __init__(
        self, request: Request, store: "Store", cursor: Cursor, settings: JsonObject, headers: dict[str, str]
    ) -> None:
        """`settings` has the fields that the store leaves out of each event's `response`."""
        self.background = None
        self._keep_alive_seconds = service_of(request).settings.sse_keep_alive_interval or float("inf")
        self._store = store
        self._cursor = cursor
        self._settings = {name: value for name, value in settings.items() if name not in CHANGING}
        self._header_list = [
            *STREAM_HEADERS,
            *((name.encode(), text.encode()) for name, text in headers.items()),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(body: bytes, *, more_body: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more_body})

        settings = await in_thread(self._take_settings)
        client_left = asyncio.Event()
        with watching_client(scope, client_left.set):
            await send({"type": "http.response.start", "status": 200, "headers": self._header_list})
            last_write = monotonic()
            try:
                async with contextlib.aclosing(self._store.events(self._cursor)) as pages:
                    async for page in pages:
                        if client_left.is_set():
                            return
                        for frames in self._frames(page, settings):
                            await write(frames)
                            last_write = monotonic()
                        self._cursor = page.reached
                        if monotonic() - last_write >= self._keep_alive_seconds and not page.has_more:
                            await write(KEEP_ALIVE)
                            last_write = monotonic()
            except ApiError as error:
                context_of(scope).error = error
                # Inside an event nothing more can be said. The connection is closed, and the client drops it.
                if not self._cursor.part:
                    await write(self._interruption(error), more_body=False)
            else:
                await write(b"", more_body=False)

    def _take_settings(self) -> bytes:
        """Their JSON, without the braces. Only that is kept."""
        settings, self._settings = self._settings, {}
        return escape_line_separators(encode(settings)[1:-1])

    def _frames(self, page: NewEvents, settings: bytes) -> Iterator[bytes]:
        """The bytes to send for a page. Long settings come in slices, so that they are never copied whole."""
        if not page.text:
            return
        pieces = []
        for line in escape_line_separators(page.text).split(b"\n"):
            if not self._cursor.part:
                pieces.append(b"event: %b\ndata: " % event_type(line))
                if has_response(line):
                    head, _, line = line.partition(_RESPONSE)
                    pieces += [head, _RESPONSE]
                    for start in range(0, len(settings), _SLICE_BYTES):
                        if start:
                            yield b"".join(pieces)
                            pieces = []
                        pieces.append(settings[start : start + _SLICE_BYTES])
                    pieces.append(b",")
            pieces += [line, b"\n\n"]
        yield b"".join(pieces[:-1] if page.reached.part else pieces)

    def _interruption(self, error: ApiError) -> bytes:
        """The stream has failed, but the response may not have.

        So this event is no part of it, and repeats the last number. That is where the client must resume.
        """
        flat = {"code": error.code, "message": error.message, "param": error.param}
        event = {"type": "error", **flat, **openai_error(error), "sequence_number": self._cursor.after}
        return escape_line_separators(sse(event, "error"))
