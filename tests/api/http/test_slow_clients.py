"""Which clients of a stream are dropped: those that lag or stall, and not those that meet a large write."""

import asyncio
import contextlib
import http.client
import json
import socket

import pytest
import trustme

from app.api.http.frame_writers import SLICE_BYTES, AsgiWriter, ReaderLimits
from tests.support.client import trusting, wait_until
from tests.support.local_server import on_loop
from tests.support.replay import say
from tests.support.wire import _serving, new_service

LIMIT = 4 * SLICE_BYTES
STEP, BURST = b"s" * (SLICE_BYTES // 2), b"b" * (3 * LIMIT)


class Reader:
    """Takes one slice each time that it is told to."""

    def __init__(self, stall_seconds=3600):
        self.received, self.is_complete, self.disconnects = bytearray(), False, 0
        self.writer = AsgiWriter(self._send, ReaderLimits(LIMIT, stall_seconds), self._disconnect)
        self._turns = asyncio.Semaphore(0)

    async def read(self, slices):
        for _ in range(slices):
            self._turns.release()
            for _ in range(3):
                await asyncio.sleep(0)

    async def _send(self, message):
        await self._turns.acquire()
        self.received += message["body"]
        self.is_complete = not message["more_body"]

    def _disconnect(self):
        self.disconnects += 1


def writes_until_dropped(writes, slices_per_write):
    """None if the reader is never dropped, in which case it must get every byte."""

    async def run():
        reader = Reader()
        with contextlib.closing(reader.writer) as writer:
            for count, frames in enumerate(writes):
                writer.write(frames)
                if reader.disconnects:
                    writer.write(frames)
                    assert reader.disconnects == 1
                    return count
                await reader.read(slices_per_write(count))
            expected = b"".join(writes) + BURST
            await asyncio.gather(writer.finish(BURST), reader.read(len(expected) // SLICE_BYTES + 2))
        assert reader.is_complete and reader.received == expected
        return None

    return on_loop(run())


@pytest.mark.parametrize(
    "writes",
    [
        [STEP, BURST * 20, *[STEP] * 100],
        [*[BURST, STEP] * 10, *[STEP] * 100],
        [*[STEP * 3] * 40, *[STEP] * 100],
    ],
    ids=["one", "several", "many small ones"],
)
def test_a_reader_as_fast_as_the_model_outlasts_bursts(writes):
    assert writes_until_dropped(writes, lambda count: count % 2) is None


def test_a_reader_slower_than_the_model_is_dropped():
    assert writes_until_dropped([BURST, *[STEP] * 100], lambda count: int(count % 4 == 0)) < 20


@pytest.mark.parametrize(
    ("writes", "taken"), [([STEP] * 99, 9), ([BURST, *[STEP] * 99], 10), ([BURST] * 99, 17)]
)
def test_what_waits_for_a_client_that_reads_nothing_is_bounded(writes, taken):
    assert writes_until_dropped(writes, lambda count: 0) == taken


def test_a_client_that_stalls_at_a_last_burst_is_dropped():
    async def run():
        reader = Reader(stall_seconds=0)
        await reader.writer.finish(BURST)
        return reader.disconnects, reader.is_complete

    assert on_loop(run()) == (1, False)


# Each text ends in about 3 MB of events, and the kernel's buffers hold less than the two together.
CALL = '\n<tool_call>\n{"name": "f", "arguments": {"a": "' + " b" * 20 + '"}}\n</tool_call>'
TEXTS_AND_CALLS = {
    "input": say((" a" * 1000 + CALL) * 3, step=100),
    "tools": [{"type": "function", "name": "f"}],
    "top_logprobs": 20,
}
WAYS = pytest.mark.parametrize(
    ("scheme", "version"), [("http", "1.1"), ("https", "1.1"), ("http", "1.0"), ("https", "1.0")]
)


@contextlib.contextmanager
def unread_response(server, folder, scheme, version, body, **settings):
    """Only the head has been read. HTTP/1.0 is served by `AsgiWriter` alone."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    connection.settimeout(60)
    if scheme == "https":
        authority = trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
        settings["ssl_certfile"] = str(folder / "tls.pem")
        connection = trusting(authority).wrap_socket(connection, server_hostname="127.0.0.1")
    service = new_service(**settings)
    service.attach(*server.core.service.serving())
    payload = json.dumps(body).encode()
    head = f"POST /v1/responses HTTP/{version}\r\nhost: localhost\r\ncontent-length: {len(payload)}\r\n\r\n"
    with _serving(service) as url, connection:
        connection.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        connection.sendall(head.encode() + payload)
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            wait_until(lambda: not service.runs)
            yield response


@WAYS
def test_a_stream_of_bursts_waits_for_its_reader(hermes, tmp_path, scheme, version):
    body = TEXTS_AND_CALLS | {"stream": True}
    with unread_response(hermes, tmp_path, scheme, version, body, max_stream_buffer_bytes=2**20) as response:
        lines = response.read().splitlines()
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: ")]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == "response.completed"


@pytest.mark.parametrize(("scheme", "stream"), [("http", True), ("https", True), ("https", False)])
def test_a_client_that_never_reads_a_large_reply_is_dropped(hermes, tmp_path, scheme, stream):
    body = TEXTS_AND_CALLS | {"input": say(" a" * 6000, step=500), "stream": stream}
    before = hermes.metric("prefrontal_dropped_clients_total")
    with unread_response(hermes, tmp_path, scheme, "1.1", body, client_timeout=0.3) as response:
        wait_until(lambda: hermes.metric("prefrontal_dropped_clients_total") == before + 1)
        with pytest.raises((http.client.IncompleteRead, OSError)):
            response.read()
