"""A server's memory: the front-end's for each open stream, and that of all processes when idle."""

from benchmarks.load import Load

# Steps are slow, so that no server is behind and holding tokens.
_MEMORY_STREAMS, _SLOW_STEP_MS = 1000, 1000


async def measure_stream_memory(server, quick):
    """A first lot of streams fills the room that start-up left free, and the second lot is counted."""
    streams = 64 if quick else _MEMORY_STREAMS
    await server.prepare(step_ms=0)
    sizes = [server.frontend_memory()]
    with Load(server) as load:
        for _ in range(2):
            await load.hold(streams, tokens=1000, at_once=250, step_ms=_SLOW_STEP_MS)
            sizes.append(server.frontend_memory())
    idle, before, after = sizes
    return {"streams": streams, "kib_per_stream": (after - before) / streams / 1024, "idle_mib": idle / 2**20}


async def measure_idle_memory(server, quick):
    """After one request. PSS counts a page that processes share once in all, where RSS counts it in each."""
    await server.prepare(step_ms=0)
    await server.settle()
    frontend, engine = (sum(each.memory_full_info().pss for each in part) for part in server.processes())
    return {"pss_mb": (frontend + engine) / 1e6, "frontend_mb": frontend / 1e6, "engine_mb": engine / 1e6}
