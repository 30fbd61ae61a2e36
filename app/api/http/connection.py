"""uvicorn's HTTP connection, with what it lacks.

That is limits on headers, a timeout for clients that stall, the body of a request that asks for an upgrade,
streams for HTTP/1.0, and a socket that replies can write to.
"""

import asyncio
import contextlib
import socket
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from app.api.http.access_log import note_unreadable
from app.api.http.frame_writers import SLICE_BYTES, SOCKET_EXTENSION, ClientSocket
from app.errors import ApiError
from app.metrics import DROPPED_CLIENTS
from app.settings import Settings

# A header's colon, space and line break.
_HEADER_PUNCTUATION = 4


class Connection(HttpToolsProtocol):
    """One client's connection. uvicorn makes it as its protocol class."""

    def __init__(self, settings: Settings, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._settings = settings
        # The request that is being answered, or was last. With pipelining, `cycle` is a later one.
        self._answered: RequestResponseCycle | None = None
        # Of reads in a row that held no body and completed no headers. The parser keeps all of these.
        self._pending_bytes = 0
        self._bytes_received = 0
        # How far the client had read and written at the last `check_progress`.
        self._last_read_mark = 0
        self._last_bytes_received = 0
        self._stalled_seconds = 0.0
        self._server_is_stopping = False
        # The `Upgrade` headers of the request that is being read again without them.
        self._declined: list[tuple[bytes, bytes]] = []

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = ClientSocket(transport)
        if self.scheme == "https":  # By default, a client's reading would show only after each 512 KiB.
            transport.set_write_buffer_limits(SLICE_BYTES)

    def check_progress(self, elapsed: float, timeout: float) -> None:
        """Drop a client that for `timeout` seconds has not read what waits for it, or not sent what it owes.

        The server calls this on all connections a few times a second, in place of a timer on each.
        """
        unread = self.transport.get_write_buffer_size()
        if self._server_is_stopping and self.transport.is_closing() and not unread:
            self._end_tls_close()
        # Our own writes add equally to both terms, so this moves when the client reads.
        read_mark = self._socket.bytes_written - unread
        if unread:
            stalled = read_mark == self._last_read_mark
        else:
            stalled = self._bytes_received == self._last_bytes_received and self._awaits_request()
        self._last_read_mark = read_mark
        self._last_bytes_received = self._bytes_received

        self._stalled_seconds = self._stalled_seconds + elapsed if stalled else 0.0
        if self._stalled_seconds > timeout:
            if self.cycle is not None:  # One that never sent a request, such as a port scan, isn't counted.
                DROPPED_CLIENTS.inc()
            self.transport.abort()

    def shutdown(self) -> None:
        self._server_is_stopping = True
        super().shutdown()

    def _end_tls_close(self) -> None:
        """Stop waiting for the client's `close_notify`, which TLS doesn't require us to read.

        A closing TLS transport waits 30 s for it, and a connection that lies in a client's pool never sends
        it. Ending the socket's input ends that wait. Unlike `abort`, it still delivers what TLS has handed
        to the TCP transport beneath, which `get_write_buffer_size` doesn't count.
        """
        # uvloop's wrapper of the socket has no `shutdown`, but its duplicate does.
        wrapper = self.transport.get_extra_info("socket")
        if wrapper is not None:
            with contextlib.suppress(OSError), wrapper.dup() as duplicate:  # The client may have gone.
                duplicate.shutdown(socket.SHUT_RD)

    def _awaits_request(self) -> bool:
        cycle = self.cycle
        if cycle is None or cycle.response_complete:
            # Between requests, uvicorn's own timer applies until the first byte of the next.
            return self.timeout_keep_alive_task is None
        # A pipelined request that expects a 100 owes nothing until its turn comes.
        return cycle.more_body and not self.flow.read_paused and not self.pipeline

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._bytes_received += len(data)
        self._pending_bytes += len(data)
        try:
            rest = self._parse(data)
            while rest is not None:
                self._decline_upgrade()
                rest = self._parse(rest)
        except httptools.HttpParserError as error:
            # The parser wraps what its callbacks raise.
            cause = error.__context__
            self._refuse(cause if isinstance(cause, ApiError) else _invalid())
            return
        if self._pending_bytes > self._settings.h11_max_incomplete_event_size:
            self._refuse(self._too_large())

    def _parse(self, data: bytes | memoryview) -> memoryview | None:
        """Feed the parser. If it meets a request for an upgrade, return what follows its headers."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return memoryview(data)[upgrade.args[0] :]
        return None

    def _should_upgrade(self) -> bool:
        """Makes uvicorn pass over a request for an upgrade, which `_decline_upgrade` reads again."""
        return True

    def _decline_upgrade(self) -> None:
        """Serve a request with an `Upgrade` header as an ordinary one. Java's client sends `h2c` unasked.

        The parser stops after the headers of such a request, and takes the rest for another protocol. So a
        new parser is given the same headers without that one. It then reads the rest as usual: the body,
        however it is framed, and any further requests. The app still gets the header.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":  # It is an upgrade whatever its headers say.
            raise httptools.HttpParserInvalidMethodError
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        self._declined = [header for header in self.headers if header[0] == b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's own has.
        self._parse(b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(lines)))

    def on_headers_complete(self) -> None:
        self._pending_bytes = 0
        self._check_headers()
        if self.parser.should_upgrade():
            return
        if self._declined:
            self.headers += self._declined
            self._declined = []
        super().on_headers_complete()
        scope: Any = self.scope
        if scope["http_version"] != "1.1":
            _without_chunks(self.cycle)
        else:
            scope["extensions"] = {SOCKET_EXTENSION: self._socket}
            if self.expect_100_continue:
                _close_if_refused_unread(self.cycle)
        _in_slices(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._pending_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        # A large body has paused reading, and only a socket that is read shows that its client has left.
        if not self.pipeline:
            self.flow.resume_reading()

    def _check_headers(self) -> None:
        headers, max_count = self.headers, self._settings.h11_max_header_count
        if max_count and len(headers) > max_count:
            raise ApiError(f"The request has more than {max_count} headers.", code="headers_too_large")
        limit = self._settings.h11_max_incomplete_event_size
        if self._bytes_received > limit:  # Else there is no need to add them up.
            size = sum(len(name) + len(value) + _HEADER_PUNCTUATION for name, value in headers)
            if len(self.url) + size > limit:
                raise self._too_large()

    def _too_large(self) -> ApiError:
        limit = self._settings.h11_max_incomplete_event_size
        return ApiError(f"The request's headers exceed {limit} bytes.", code="headers_too_large")

    def _refuse(self, error: ApiError) -> None:
        """Close a connection that can't be read further. A 400 is sent unless it would land in a response."""
        if self.transport.is_closing():
            return
        note_unreadable(self.client, error, self._settings)
        answered = self._answered
        if answered and answered.response_started and not answered.response_complete:
            self.transport.close()
        else:
            self.send_400_response(error.message)
        # The transport reports the loss only once the client has read everything.
        self._end_response()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answered = cycle
        super()._start_asgi_task(cycle, app)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._end_response()

    def _end_response(self) -> None:
        # uvicorn tells only the last request that it has read.
        if self._answered and not self._answered.response_complete:
            self._answered.disconnected = True
            self._answered.message_event.set()
        self._socket.note_lost()

    def pause_writing(self) -> None:
        self._socket.backed_up = True
        super().pause_writing()

    def resume_writing(self) -> None:
        self._socket.backed_up = False
        # The client has read, though the next slice may fill the buffer to just where it was.
        self._stalled_seconds = 0.0
        super().resume_writing()


def _without_chunks(cycle: RequestResponseCycle) -> None:
    """Send a response as HTTP/1.0 needs it: with no chunks and no 100.

    A body of unknown length then ends when the connection closes. uvicorn closes it, but writes a body
    unframed only within a length that it expects.
    """
    send = cycle.send
    cycle.waiting_for_100_continue = False
    cycle.chunked_encoding = False

    async def send_unframed(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.send = send_unframed  # type: ignore[method-assign]


def _in_slices(cycle: RequestResponseCycle) -> None:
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


def _close_if_refused_unread(cycle: RequestResponseCycle) -> None:
    """Close the connection after a refusal that is sent in place of a 100.

    The client may never send the body that it declared, and its next request would be read as that body.
    """
    send = cycle.send

    async def send_and_close(message: Any) -> None:
        if cycle.waiting_for_100_continue and cycle.more_body and not cycle.body:
            cycle.keep_alive = False
        await send(message)

    cycle.send = send_and_close  # type: ignore[method-assign]


def _invalid() -> ApiError:
    return ApiError("Invalid HTTP request received.", code="invalid_http")
