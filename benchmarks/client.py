"""The load generator's HTTP client, and the three protocols as far as it speaks them."""

import asyncio
import json
from time import monotonic
from typing import NamedTuple

_HEAD = (
    b"POST %b HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n"
)


class Usage(NamedTuple):
    prompt_tokens: int
    output_tokens: int


class Chat:
    path = "/v1/chat/completions"
    last_event = b"data: [DONE]"
    limit_field = "max_tokens"

    @staticmethod
    def body(model, messages, **fields):
        options = {"stream": True, "stream_options": {"include_usage": True}}
        return json.dumps({"model": model, "messages": messages, **options, **fields}).encode()

    @staticmethod
    def usage(events):
        usage = _data(events[-2])["usage"]
        return Usage(usage["prompt_tokens"], usage["completion_tokens"])


class Responses:
    path = "/v1/responses"
    last_event = (b"event: response.completed", b"event: response.incomplete")
    limit_field = "max_output_tokens"

    @staticmethod
    def body(model, messages, **fields):
        options = {"stream": True, "store": False}
        return json.dumps({"model": model, "input": messages, **options, **fields}).encode()

    @staticmethod
    def usage(events):
        usage = _data(events[-1])["response"]["usage"]
        return Usage(usage["input_tokens"], usage["output_tokens"])


class Chained(Responses):
    """Only a conversation's first request has its history. The others name the response before them."""

    @staticmethod
    def continuing(body, events):
        request = json.loads(body)
        earlier = _data(events[-1])["response"]["id"]
        # A turn's two messages, and the replay engine's script.
        return json.dumps(
            request | {"input": request["input"][-3:], "previous_response_id": earlier}
        ).encode()


class Messages:
    path = "/v1/messages"
    last_event = b"event: message_stop"
    limit_field = "max_tokens"

    @staticmethod
    def body(model, messages, **fields):
        options = {"stream": True, "max_tokens": 4096, "thinking": {"type": "adaptive"}}
        return json.dumps({"model": model, "messages": messages, **options, **fields}).encode()

    @staticmethod
    def usage(events):
        usage = _data(events[0])["message"]["usage"] | _data(events[-2])["usage"]
        return Usage(usage["input_tokens"], usage["output_tokens"])


def _data(event):
    return json.loads(event.partition(b"data: ")[2])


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
