"""The front-end's memory for each open stream."""

import asyncio

from tests.bench.load import Load

# Steps are slow, so that no server is behind and holding tokens.
STREAMS, STEP_MS = 1024, 500
_TOKENS = 1000


async def measure(server, quick):
    streams = 128 if quick else STREAMS
    await server.prepare(STEP_MS)
    with Load(server) as load:
        await load.hold(32, _TOKENS, at_once=32)  # What the first streams set up for all is not counted.
        before = server.frontend_memory()
        await load.hold(streams, _TOKENS, at_once=128)
        await asyncio.sleep(1)
        after = server.frontend_memory()
        load.check_held()
    return {
        "streams": streams,
        "kib_per_stream": (after - before) / streams / 2**10,
        "base_mib": before / 2**20,
    }
