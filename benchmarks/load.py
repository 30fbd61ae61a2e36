"""Streams whose every token is timed twice: as it leaves the engine, and as it reaches the client."""

import asyncio
import math
import re
import time
import uuid
from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import msgspec

from benchmarks.client import BenchError, Exchange
from benchmarks.servers import cpu_seconds
from benchmarks.workloads import chat_body
from tests.support.replay import say

# One token, whose text occurs nowhere else in a reply, so that a server's merging can't hide it.
_WORD = "tide"
STEP_MS = 20
_LEAD_IN_SECONDS = 0.3
_SPARE_TOKENS = 40  # for the steps that opening the streams takes


@dataclass(frozen=True)
class Window:
    """A span of time, and the cores that each party used in it. Times are on the monotonic clock."""

    start: float
    end: float
    frontend_cores: float = 0
    engine_cores: float = 0
    generator_cores: float = 0

    def select(self, times):
        """The slice of the sorted `times` that falls inside."""
        return slice(bisect_left(times, self.start), bisect_left(times, self.end))

    def count(self, series):
        return sum(len(times[self.select(times)]) for times in series)

    def rate(self, series):
        return self.count(series) / (self.end - self.start)

    def while_open(self, traces):
        """Cut short where the first of these streams ended."""
        return replace(self, end=min(self.end, *(trace.left[-1] for trace in traces)))

    def cores(self):
        return {name: value for name, value in vars(self).items() if name.endswith("_cores")}


@dataclass(frozen=True)
class Trace:
    """When one stream's request and tokens passed each point."""

    sent: float  # by the client
    arrived: float  # at the engine
    left: list[float]  # the engine, for each token
    received: list[float]  # by the client, for each token
    frames: list[float]  # received by the client

    def added_to_first_token(self):
        """The way in plus the way out."""
        return (self.arrived - self.sent) + (self.received[0] - self.left[0])

    def delays(self, window):
        """From engine to client, for the tokens that left in the window."""
        chosen = window.select(self.left)
        return [got - left for left, got in zip(self.left[chosen], self.received[chosen], strict=True)]

    def added_between_tokens(self, window):
        """How much longer each gap was at the client than at the engine."""
        return [later - earlier for earlier, later in pairwise(self.delays(window))]


def times_of(text, reads, read_times):
    """For each occurrence of `text` in a stream, the time of the read that completed it."""
    ends = list(accumulate(map(len, reads)))
    matches = re.finditer(re.escape(text), b"".join(reads))
    return [read_times[bisect_left(ends, match.end())] for match in matches]


def percentile(values, percent):
    """By nearest rank, so that the result is a value that was measured."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def frames_per_token(traces, window):
    tokens = window.count(trace.received for trace in traces)
    return window.count(trace.frames for trace in traces) / tokens if tokens else 0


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
