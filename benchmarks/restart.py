"""The pause that streams see when the engine's process is killed, and where that time goes."""

import asyncio
import time
from itertools import pairwise

from benchmarks.client import BenchError, NotServed
from benchmarks.load import STEP_MS, Load, token_times

RESTART_STAGES = {
    "noticing_s": "Noticing, and ending the old processes",
    "importing_s": "A new process, its imports and vLLM's configuration",
    "loading_s": "The engine's start, and joining it",
    "resuming_s": "Resuming",
}
# What the server logs as each stage ends. The last one ends with a token.
_LOG_LINES = (b"Starting it again", b"Starting the engine for", b"The engine is serving again")
_RESTART_STREAMS, _RESTART_TOKENS = 8, 100
_LOG_POLL_SECONDS = 0.01


async def measure_restart(server, quick):
    """It leaves a peer without an engine, so nothing can be measured after it."""
    with Load(server) as load, server.log.open("rb") as log:
        await load.hold(_RESTART_STREAMS, _RESTART_TOKENS, at_once=_RESTART_STREAMS, step_ms=STEP_MS)
        engines = server.processes()[1]
        log.read()
        killed = time.monotonic()
        for engine in engines:
            engine.kill()
        logged = await _time_lines(log, load.held)
    arrivals = [token_times(stream) for stream in load.held]
    if any(len(times) < _RESTART_TOKENS for times in arrivals):
        raise NotServed("its streams end with the engine")
    if any(len(times) > _RESTART_TOKENS for times in arrivals):
        raise BenchError("a stream repeated tokens")
    gaps = [gap for times in arrivals for gap in pairwise(times)]
    last_token, next_token = max(gaps, key=lambda gap: gap[1] - gap[0])
    return {"pause_s": next_token - last_token} | stages([killed, *map(logged.get, _LOG_LINES), next_token])


def stages(moments):
    """The time between each moment and the next, where both are known."""
    spans = zip(RESTART_STAGES, pairwise(moments), strict=True)
    return {name: max(0, end - start) for name, (start, end) in spans if None not in (start, end)}


async def _time_lines(log, streams):
    """When each line appeared, until the streams end. The log's own times are whole seconds."""
    text, times = b"", {}
    while not all(stream.ended.is_set() for stream in streams):
        await asyncio.sleep(_LOG_POLL_SECONDS)
        text += log.read()
        for line in _LOG_LINES:
            if line in text:
                times.setdefault(line, time.monotonic())
    return times
