"""How a reply reaches its client: a writer for a stream's frames, and word that the client has gone.

Each has two forms. The plain one uses nothing but ASGI, so it works under any server, test client or
middleware. The direct one is taken when our own connection has put its socket into the request's scope.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from starlette.types import Receive, Scope, Send

from app.api.http.socket_writer import ClientSocket, SocketWriter
from app.metrics import DROPPED_CLIENTS

# The name of the ASGI extension that holds a `ClientSocket`. Without it, the plain forms are used.
SOCKET_EXTENSION = "prefrontal.socket"


class FrameWriter(Protocol):
    """Writes the body of a response whose headers have been sent."""

    def write(self, frames: bytes) -> None:
        """Never waits, because the task that reads the engine calls it. A client that lags is dropped."""

    def flush(self) -> None:
        """Hand on now what would otherwise wait for the rest of the step."""

    async def finish(self, frames: bytes) -> None:
        """Write the last frames, and end the response."""

    def close(self) -> None:
        """Write nothing more. Safe to repeat, and after `finish`."""


def frame_writer(scope: Scope, send: Send, max_unread: int, on_disconnect: Callable[[], None]) -> FrameWriter:
    if socket := _socket_of(scope):
        return SocketWriter(socket, send, max_unread)
    return AsgiWriter(send, max_unread, on_disconnect)


@contextmanager
def watching_client(scope: Scope, receive: Receive, on_disconnect: Callable[[], None]) -> Iterator[None]:
    """Call `on_disconnect` if the client goes, or has gone. The request's body must have been read."""
    socket = _socket_of(scope)
    if socket is None:
        watcher = asyncio.create_task(_await_disconnect(receive, on_disconnect))
        try:
            yield
        finally:
            watcher.cancel()
        return
    socket.watch(on_disconnect)
    try:
        yield
    finally:
        socket.unwatch(on_disconnect)


def _socket_of(scope: Scope) -> ClientSocket | None:
    return (scope.get("extensions") or {}).get(SOCKET_EXTENSION)


async def _await_disconnect(receive: Receive, on_disconnect: Callable[[], None]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    on_disconnect()


class AsgiWriter:
    """Frames gather in a buffer, and a task of its own passes them to `send`, which may have to wait."""

    def __init__(self, send: Send, max_unread: int, on_disconnect: Callable[[], None]) -> None:
        self._send = send
        self._max_unread = max_unread
        self._on_disconnect = on_disconnect
        self._unsent = bytearray()
        self._more_to_come = True
        self._has_work = asyncio.Event()
        self._sender = asyncio.create_task(self._send_all())

    def write(self, frames: bytes) -> None:
        if len(self._unsent) > self._max_unread:
            DROPPED_CLIENTS.inc()
            self._on_disconnect()
            return
        self._unsent += frames
        self._has_work.set()

    def flush(self) -> None:
        """`write` has woken the sender already."""

    async def finish(self, frames: bytes) -> None:
        self._unsent += frames
        self._more_to_come = False
        self._has_work.set()
        await self._sender

    def close(self) -> None:
        self._sender.cancel()

    async def _send_all(self) -> None:
        more_body = True
        while more_body:
            await self._has_work.wait()
            self._has_work.clear()
            body, more_body = bytes(self._unsent), self._more_to_come
            self._unsent.clear()
            try:
                await self._send({"type": "http.response.body", "body": body, "more_body": more_body})
            except OSError:  # ASGI's way to say that the connection is closed.
                self._on_disconnect()
                return
