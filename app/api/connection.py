"""uvicorn's HTTP connection, opened up so that the task that reads the engine can write to it directly.

Passing each token to its request's task, for an ASGI `send`, would cost more than all the rest of the token.
"""

import asyncio
from typing import Any, ClassVar, Protocol

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from app.api.chunking import Chunks
from app.api.limits import MAX_HEADER_BYTES
from app.metrics import DROPPED_CLIENTS
from app.settings import Settings

SCOPE_KEY = "prefrontal.connection"


class Watcher(Protocol):
    def lost(self) -> None:
        """The client has gone."""

    def silent(self, seconds: float) -> None:
        """Nothing has been written for this long."""


class Connection(HttpToolsProtocol):
    settings: ClassVar[Settings]
    # The reply in progress.
    watcher: Watcher | None = None
    is_lost = False

    _head_bytes: int | None = None
    _received = 0
    # What `tick` saw last time, and for how long each has not moved.
    _seen = (0, 0, 0)
    _silent_for = _stalled_for = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.chunks = Chunks(transport, self.settings.max_stream_buffer_bytes)

    def watch(self, watcher: Watcher | None) -> None:
        self.watcher, self._silent_for = watcher, 0.0

    def tick(self, seconds: float) -> None:
        """One sweep over all connections, a few times a second, stands in for timers on each."""
        unread = self.transport.get_write_buffer_size()
        written = self.chunks.written
        seen, self._seen = self._seen, (written, written - unread, self._received)
        wrote, drained, received = (now != before for now, before in zip(self._seen, seen, strict=True))
        stalled = not drained if unread else not received and self._awaits_request()
        self._stalled_for = self._stalled_for + seconds if stalled else 0.0
        self._silent_for = 0.0 if wrote else self._silent_for + seconds
        if self._stalled_for > self.settings.client_timeout:
            self._drop()
        elif self.watcher and not wrote:
            self.watcher.silent(self._silent_for)

    def _awaits_request(self) -> bool:
        cycle = self.cycle
        if cycle is None or cycle.response_complete:
            return self.timeout_keep_alive_task is None
        return cycle.more_body and not self.flow.read_paused

    def _drop(self) -> None:
        if self.cycle is not None:
            DROPPED_CLIENTS.inc()
        self.chunks.close()
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The request's headers exceed {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        scope: Any = self.scope
        scope[SCOPE_KEY] = self

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self.chunks.close()
        super().connection_lost(exc)
        if self.watcher:
            self.watcher.lost()

    def pause_writing(self) -> None:
        self.chunks.backed_up = True
        super().pause_writing()

    def resume_writing(self) -> None:
        self.chunks.backed_up = False
        super().resume_writing()


def connection_class(settings: Settings) -> type[Connection]:
    return type("Connection", (Connection,), {"settings": settings})
