"""The time that the front-end adds to tokens, under a steady load."""

import asyncio
import random
import time

from benchmarks.load import Load
from benchmarks.timing import frames_per_token, percentile
from benchmarks.workloads import document

_LATENCY_STREAMS = 256
_SHORT_REQUESTS_A_SECOND = 20
LATENCY_CASES = {"256 streams": 0, "and 100,000-token prompts": 100_000}


async def measure_latency(server, long_prompt_tokens, quick):
    seconds = 2 if quick else 10
    with Load(server) as load:
        short_ones = [load.stream(2) for _ in range(seconds * _SHORT_REQUESTS_A_SECOND)]
        long_ones = [
            load.stream(2, document(long_prompt_tokens)) for _ in range(seconds) if long_prompt_tokens
        ]
        await load.begin(_LATENCY_STREAMS, seconds)
        window, *_ = await asyncio.gather(
            load.watch(seconds), _scatter(server, short_ones, seconds), _each_second(server, long_ones)
        )
        traces = await load.finish()
    held = [traces[stream] for stream in load.held]
    window = window.while_open(held)
    return {
        **_spread("first_token", [traces[stream].added_to_first_token() for stream in short_ones]),
        **_spread("between_tokens", [gap for trace in held for gap in trace.added_between_tokens(window)]),
        **_spread("token_delay", [delay for trace in held for delay in trace.delays(window)]),
        **_spread("long_first_token", [traces[stream].added_to_first_token() for stream in long_ones]),
        "frames_per_token": frames_per_token(held, window),
        "engine_tokens_per_s": window.rate(trace.left for trace in held),
        **window.cores(),
    }


async def _scatter(server, streams, seconds):
    """At random moments, which neither wait for earlier replies nor keep time with the engine's steps."""
    moments = random.Random(0)
    await asyncio.gather(*(_send_after(server, stream, moments.uniform(0, seconds)) for stream in streams))


async def _each_second(server, streams):
    """Never two at once: the engine would have to take the second in chunks."""
    start = time.monotonic()
    for number, stream in enumerate(streams):
        await _send_after(server, stream, start + number - time.monotonic())


async def _send_after(server, stream, delay):
    await asyncio.sleep(max(0, delay))
    (await stream.complete(server.port)).events()


def _spread(name, seconds):
    return {f"{name}_p{percent}_ms": percentile(seconds, percent) * 1e3 for percent in (50, 99) if seconds}
