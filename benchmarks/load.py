"""Streams whose every token is timed twice: as it leaves the engine, and as it reaches the client."""

import asyncio
import time
import uuid

import msgspec

from benchmarks.client import BenchError, Exchange
from benchmarks.server import cpu_seconds
from benchmarks.timing import Trace, Window, times_of
from benchmarks.workloads import chat_body, say

# One token, whose text occurs nowhere else in a reply, so that a server's merging can't hide it.
_WORD = "tide"
STEP_MS = 20
_LEAD_IN_SECONDS = 0.3
_SPARE_TOKENS = 40  # for the steps that opening the streams takes


class Load:
    """A context manager that closes every stream it opened."""

    def __init__(self, server):
        self._server = server
        self._labels = {}
        self.held = []

    def __enter__(self):
        path = self._server.timeline
        self._timeline_start = path.stat().st_size if path and path.exists() else 0
        return self

    def __exit__(self, *_):
        for stream in self._labels:
            stream.close()

    def stream(self, tokens, prefix="", **script):
        label = uuid.uuid4().hex[:12]
        body = chat_body(self._server.model, prefix + say(f" {_WORD}", repeat=tokens, label=label, **script))
        stream = Exchange(body, awaited=_WORD.encode())
        self._labels[stream] = label
        return stream

    async def hold(self, count, tokens, at_once, step_ms):
        """Opens streams, some at a time, and returns when each has had its first token."""
        turn = asyncio.Semaphore(at_once)

        async def open_one(stream):
            async with turn:
                await stream.send(self._server.port)
                await stream.begun.wait()

        self.held += (streams := [self.stream(tokens, step_ms=step_ms) for _ in range(count)])
        await asyncio.gather(*map(open_one, streams))
        self.check_held()

    async def begin(self, count, seconds):
        """Starts a load that lasts a little longer than `seconds`.

        An overloaded server may admit no request at all. So the streams are opened while the engine
        steps slowly, and they end by themselves.
        """
        if not self._server.timeline:
            raise BenchError("this needs a server that was started with REPLAY_TIMELINE=FILE")
        tokens = round((_LEAD_IN_SECONDS + seconds) * 1000 / STEP_MS) + _SPARE_TOKENS
        await self.hold(count, tokens, at_once=1000, step_ms=min(2 * count, 750))
        await self._server.prepare(STEP_MS)
        await asyncio.sleep(_LEAD_IN_SECONDS)

    def check_held(self):
        for stream in self.held:
            if stream.ended.is_set():
                raise BenchError(f"a stream ended early: {b''.join(stream.reads)[-400:]!r}")

    async def watch(self, seconds):
        """Lets the load run, and notes the cores that each party used."""
        frontend, engines = self._server.processes()

        def clocks():
            return time.monotonic(), cpu_seconds(frontend), cpu_seconds(engines), time.process_time()

        start, *before = clocks()
        await asyncio.sleep(seconds)
        end, *after = clocks()
        return Window(start, end, *((b - a) / (end - start) for a, b in zip(before, after, strict=True)))

    async def finish(self):
        """Waits for every stream to end, and returns each one's trace."""
        for stream in self._labels:
            await stream.ended.wait()
        for stream in self._labels:
            stream.events()
        with self._server.timeline.open("rb") as file:
            file.seek(self._timeline_start)
            records = {record["label"]: record for record in map(msgspec.json.decode, file)}
        return {stream: _trace(stream, records[label]) for stream, label in self._labels.items()}


def token_times(stream):
    """When each token of one of a `Load`'s streams reached the client."""
    return times_of(_WORD.encode(), stream.reads, stream.read_times)


def _trace(stream, record):
    received = token_times(stream)
    if len(received) != len(record["left"]):
        raise BenchError(f"{len(received)} of a stream's {len(record['left'])} tokens arrived")
    frames = times_of(b"data: ", stream.reads, stream.read_times)
    return Trace(stream.sent, record["arrived"], record["left"], received, frames)
