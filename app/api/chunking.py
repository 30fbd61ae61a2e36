"""Writes the body of a chunked response straight to its socket, and never waits."""

import asyncio

from app.metrics import DROPPED_CLIENTS


class Chunks:
    """A system call leaves the processor's caches cold, so a step's frames are made before any is sent."""

    __slots__ = ("_most_unread", "_open", "_transport", "_unsent", "backed_up", "written")

    def __init__(self, transport: asyncio.Transport, most_unread: int) -> None:
        self.written = 0
        # The client reads more slowly than it is written to.
        self.backed_up = False
        self._transport = transport
        self._most_unread = most_unread
        self._unsent = b""
        self._open = True

    def write(self, data: bytes) -> None:
        """The data goes out as soon as the running task yields."""
        if self._unsent:
            self._unsent += data
            return
        if not _outbox:
            asyncio.get_running_loop().call_soon(_send_outbox)
        self._unsent = data
        _outbox.append(self)

    def take_unsent(self) -> bytes:
        data, self._unsent = self._unsent, b""
        return data

    def close(self) -> None:
        self._open = False

    def _send(self) -> None:
        data, self._unsent = self._unsent, b""
        if not (data and self._open):
            return
        if self.backed_up and self._transport.get_write_buffer_size() > self._most_unread:
            DROPPED_CLIENTS.inc()
            self.close()
            return self._transport.abort()
        chunk = b"%x\r\n%b\r\n" % (len(data), data)
        self.written += len(chunk)
        try:
            self._transport.write(chunk)
        except RuntimeError:  # The transport has closed, and the connection is about to hear of it.
            self.close()


_outbox: list[Chunks] = []


def _send_outbox() -> None:
    try:
        for chunks in _outbox:
            chunks._send()
    finally:
        _outbox.clear()
