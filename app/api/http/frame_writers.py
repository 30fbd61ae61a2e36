"""Writes a stream's frames to its client, and notices when the client has gone or stopped reading.

There are two writers. `AsgiWriter` uses nothing but ASGI, so it works under any server, test client or
middleware. But ASGI's `send` can only be awaited, so each token has to wake another task. `SocketWriter` is
taken when our own connection has put its socket into the request's scope. uvicorn then sends the headers and
the end of the response as usual, and between the two we write HTTP chunks to its transport ourselves. This
saves 28% of a chat token's CPU time. Frames that are large, or whose client is behind, still go through an
`AsgiWriter`. So the transport never holds much, and one place decides when a client is dropped.

The number of unread bytes doesn't tell a stalled client from a good one. A Responses stream repeats all of a
text's logprobs when the text ends, which may be tens of megabytes at once, and no client reads that before
the next token. So a client is dropped for one of three reasons:

1. It lags. Each ordinary write adds to its lag, and each byte that it reads takes from it. A burst, which is
   one large write, adds nothing, so a client that reads as fast as the model writes never lags.
2. It has read nothing for `--client-timeout`.
3. Bursts have piled up. This bounds the memory of a stream that has little else.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from starlette.requests import Request
from starlette.types import Scope, Send

from app.api.http.context import context_of, service_of
from app.metrics import DROPPED_CLIENTS
from app.work import commit

# The most that is handed on at once. What lies below `send` doesn't say how much of a write has been read.
SLICE_BYTES = 2**16
# What waits may be this many times the limit on lag, or the largest burst if that is more.
_MAX_BURSTS = 16

# The name of the ASGI extension that holds a `ClientSocket`. Without it, the plain forms are used.
SOCKET_EXTENSION = "prefrontal.socket"


class ReaderLimits(NamedTuple):
    """How slow a client may be before it is dropped."""

    max_lag_bytes: int
    stall_seconds: float


class FrameWriter(Protocol):
    """Writes the body of a response whose headers have been sent."""

    def write(self, frames: bytes) -> None:
        """Write frames without waiting, as the task that reads the engine must. It may drop the client."""

    def write_pieces(self, pieces: Iterator[bytes]) -> None:
        """Write frames that are too long to make at once. They are drawn only as the client reads."""

    def flush(self) -> None:
        """Hand on now what would otherwise wait for the rest of the step."""

    async def finish(self, frames: bytes, more: Iterator[bytes] | None = None) -> None:
        """Write the last frames, and end the response. `more` is drawn on only as the client reads."""

    def close(self) -> None:
        """Write nothing more. Safe to repeat, and after `finish`."""


class AsgiWriter:
    """A `FrameWriter` whose frames gather in a buffer, from which a task of its own sends them."""

    def __init__(self, send: Send, limits: ReaderLimits, disconnect: Callable[[], None]) -> None:
        self._send = send
        self._limits = limits
        self._disconnect = disconnect
        # A slice stays here until `send` has returned.
        self._unsent = bytearray()
        self._lag = 0
        self._burst_above = min(SLICE_BYTES, limits.max_lag_bytes // 4)
        self._max_unsent = _MAX_BURSTS * limits.max_lag_bytes
        self._more_to_come = True
        # What has yet to be drawn, and whatever was written after it.
        self._rest = deque[Iterator[bytes]]()
        self._is_dropped = False
        self._has_work = asyncio.Event()
        self._sender = asyncio.create_task(self._send_all())

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent or self._rest)

    def write(self, frames: bytes) -> None:
        if self._lag > self._limits.max_lag_bytes or len(self._unsent) > self._max_unsent:
            self._drop()
        if self._is_dropped:
            return
        if len(frames) > self._burst_above:
            self._max_unsent = max(self._max_unsent, _MAX_BURSTS * len(frames))
        else:
            self._lag += len(frames)
        self._add(frames)

    def write_pieces(self, pieces: Iterator[bytes]) -> None:
        self._rest.append(pieces)
        self._has_work.set()

    def flush(self) -> None:
        """Do nothing, since `write` has woken the sender already."""

    async def finish(self, frames: bytes, more: Iterator[bytes] | None = None) -> None:
        if self._is_dropped:
            return
        self._add(frames)
        if more:
            self._rest.append(more)
        self._more_to_come = False
        await self._sender

    def close(self) -> None:
        self._sender.cancel()

    def _add(self, frames: bytes) -> None:
        if self._rest:
            self._rest.append(iter([frames]))
        else:
            self._unsent += frames
        self._has_work.set()

    def _drop(self) -> None:
        if not self._is_dropped:
            self._is_dropped = True
            DROPPED_CLIENTS.inc()
            self._disconnect()

    async def _send_all(self) -> None:
        more_body = True
        try:
            while more_body:
                await self._has_work.wait()
                while self._rest and len(self._unsent) <= SLICE_BYTES:
                    if (piece := next(self._rest[0], None)) is None:
                        self._rest.popleft()
                    else:
                        self._unsent += piece
                        await asyncio.sleep(0)
                more_body = self._more_to_come or len(self._unsent) > SLICE_BYTES
                await self._send_slice(more_body)
                if self._more_to_come and not self.is_sending:
                    self._has_work.clear()
        except TimeoutError:
            self._drop()
        except OSError:  # ASGI's way to say that the connection is closed.
            self._disconnect()

    async def _send_slice(self, more_body: bool) -> None:
        body = bytes(self._unsent[:SLICE_BYTES])
        async with asyncio.timeout(self._limits.stall_seconds):
            await self._send({"type": "http.response.body", "body": body, "more_body": more_body})
        del self._unsent[: len(body)]
        self._lag = max(self._lag - len(body), 0)


class ClientSocket:
    """The part of a connection that its replies may use. The connection keeps it up to date."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.bytes_written = 0
        # The transport's buffer is filling, because the client reads more slowly than it is written to.
        self.backed_up = False
        self._is_lost = False
        self._on_disconnect: Callable[[], None] | None = None

    def watch(self, on_disconnect: Callable[[], None]) -> None:
        self._on_disconnect = on_disconnect
        if self._is_lost:
            on_disconnect()

    def unwatch(self, on_disconnect: Callable[[], None]) -> None:
        if self._on_disconnect == on_disconnect:  # The connection's next reply may have begun.
            self._on_disconnect = None

    def note_lost(self) -> None:
        """Tell the watcher that the connection has closed. Safe to repeat."""
        self._is_lost = True
        on_disconnect, self._on_disconnect = self._on_disconnect, None
        if on_disconnect:
            on_disconnect()


class SocketWriter:
    """A `FrameWriter` that writes to the connection's transport.

    A system call leaves the processor's caches cold. So `write` only gathers the frames, which
    are sent when the running task yields: all of a step's frames are made first, and then all are sent.
    That saves 7% of a chat token's CPU time.
    """

    __slots__ = ("_limits", "_queue", "_send", "_socket", "_unsent")

    def __init__(self, socket: ClientSocket, send: Send, limits: ReaderLimits) -> None:
        self._socket = socket
        self._send = send
        self._limits = limits
        self._unsent = b""
        # Made when frames first have to wait.
        self._queue: AsgiWriter | None = None

    def write(self, frames: bytes) -> None:
        if not self._unsent:
            if not _unflushed:
                asyncio.get_running_loop().call_soon(_flush_all)
            _unflushed.append(self)
        elif len(self._unsent) > SLICE_BYTES:  # Each of many choices would copy it again.
            self.flush()
        self._unsent += frames

    def write_pieces(self, pieces: Iterator[bytes]) -> None:
        self.flush()
        self._open_queue().write_pieces(pieces)

    async def finish(self, frames: bytes, more: Iterator[bytes] | None = None) -> None:
        body, self._unsent = self._unsent + frames, b""
        if more or self._queue or len(body) > SLICE_BYTES:
            await self._open_queue().finish(body, more)
        else:
            await self._send({"type": "http.response.body", "body": body})

    def close(self) -> None:
        self._unsent = b""
        if self._queue:
            self._queue.close()

    def flush(self) -> None:
        frames, self._unsent = self._unsent, b""
        socket, transport = self._socket, self._socket.transport
        if not frames or transport.is_closing():
            return
        if socket.backed_up or len(frames) > SLICE_BYTES or (self._queue and self._queue.is_sending):
            self._open_queue().write(frames)
            return
        chunk = b"%x\r\n%b\r\n" % (len(frames), frames)
        socket.bytes_written += len(chunk)
        transport.write(chunk)

    def _open_queue(self) -> AsgiWriter:
        if self._queue is None:
            self._queue = AsgiWriter(self._send, self._limits, self._socket.transport.abort)
        return self._queue


# The writers that have unsent frames. A process has one event loop.
_unflushed: list[SocketWriter] = []


def _flush_all() -> None:
    try:
        for writer in _unflushed:
            writer.flush()
    finally:
        _unflushed.clear()


def frame_writer(scope: Scope, send: Send, max_lag: int, on_disconnect: Callable[[], None]) -> FrameWriter:
    limits = ReaderLimits(max_lag, service_of(Request(scope)).settings.client_timeout)
    if socket := socket_of(scope):
        return SocketWriter(socket, send, limits)
    return AsgiWriter(send, limits, on_disconnect)


@contextmanager
def watching_client(scope: Scope, on_disconnect: Callable[[], None]) -> Iterator[None]:
    """Call `on_disconnect` if the client goes, or has gone. The gate no longer cancels the request."""
    context = context_of(scope)
    commit()
    context.on_disconnect = on_disconnect
    try:
        if context.has_client_left:
            on_disconnect()
        yield
    finally:
        context.on_disconnect = None


def socket_of(scope: Scope) -> ClientSocket | None:
    return (scope.get("extensions") or {}).get(SOCKET_EXTENSION)
