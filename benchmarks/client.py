"""The load generator's HTTP client. It only stores what arrives and when; reading it waits until later."""

import asyncio
from time import monotonic

from benchmarks.protocols import Chat

_HEAD = (
    b"POST %b HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n"
)


class BenchError(Exception):
    """A server did not do what a measurement needs."""


class NotServed(BenchError):
    """A server lacks what a measurement is about. For a peer that is a finding, and no failure."""


class Exchange(asyncio.Protocol):
    """One streamed request. `begun` is set once `awaited` has been received, or the reply has ended."""

    def __init__(self, body, awaited=b"data: ", protocol=Chat):
        self._request = _HEAD % (protocol.path.encode(), len(body)) + body
        self._protocol = protocol
        self._awaited = awaited
        self._transport = None
        self.reads, self.read_times = [], []
        self.begun, self.ended = asyncio.Event(), asyncio.Event()

    async def send(self, port):
        self.sent = monotonic()
        await asyncio.get_running_loop().create_connection(lambda: self, "127.0.0.1", port)

    async def complete(self, port):
        try:
            await self.send(port)
            await self.ended.wait()
        finally:
            self.close()
        return self

    def close(self):
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport):
        self._transport = transport
        self.sent = monotonic()
        transport.write(self._request)

    def data_received(self, data):
        self.read_times.append(monotonic())
        self.reads.append(data)
        if self._awaited and self._awaited in data:
            self._awaited = None
            self.begun.set()

    def connection_lost(self, _error):
        self.begun.set()
        self.ended.set()

    def events(self):
        """The events of a reply that must have succeeded and ended."""
        raw = b"".join(self.reads)
        head, _, rest = raw.partition(b"\r\n\r\n")
        if head.startswith((b"HTTP/1.1 404", b"HTTP/1.1 405", b"HTTP/1.1 501")):
            raise NotServed(f"it does not serve {self._protocol.path}")
        if not head.startswith(b"HTTP/1.1 200"):
            raise BenchError(f"the server refused a request: {raw[:500]!r}")
        events = _dechunk(rest).strip().split(b"\n\n") if rest.endswith(b"0\r\n\r\n") else [b""]
        if not events[-1].startswith(self._protocol.last_event):
            raise BenchError(f"a stream was cut short: {raw[-300:]!r}")
        return events


def _dechunk(body):
    chunks, at = [], 0
    while size := int(body[at : (start := body.index(b"\r\n", at) + 2) - 2], 16):
        chunks.append(body[start : start + size])
        at = start + size + 2
    return b"".join(chunks)
