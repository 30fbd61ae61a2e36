"""The front-end's memory for each open stream."""

from tests.bench.load import Load

# Steps are slow, so that no server is behind and holding tokens.
STREAMS, STEP_MS = 1000, 1000


async def measure(server, quick):
    """A first lot of streams fills the room that start-up left free, and the second lot is counted."""
    streams = 64 if quick else STREAMS
    await server.prepare(step_ms=0)
    sizes = [server.frontend_memory()]
    with Load(server) as load:
        for _ in range(2):
            await load.hold(streams, tokens=1000, at_once=250, step_ms=STEP_MS)
            sizes.append(server.frontend_memory())
    idle, before, after = sizes
    return {"streams": streams, "kib_per_stream": (after - before) / streams / 1024, "idle_mib": idle / 2**20}
