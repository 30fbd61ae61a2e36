"""The share of a core that a front-end spends on a router that polls /metrics."""

import asyncio
import time
from contextlib import closing
from http.client import HTTPConnection

from benchmarks.client import BenchError, NotServed
from benchmarks.load import STEP_MS, Load

# They keep the page changing, and are few enough that `vllm serve` has time to spare.
POLLED_STREAMS = 16
_POLL_SECONDS = 0.05
_POLLS_IN_A_WINDOW = 20


async def measure_polling(server, quick):
    """Seconds with polls alternate with seconds without, and the difference is what polling costs."""
    pairs = 1 if quick else 4
    await server.prepare(STEP_MS)
    polled = unpolled = 0
    with Load(server) as load, closing(HTTPConnection("127.0.0.1", server.port, timeout=10)) as connection:
        await load.hold(POLLED_STREAMS, tokens=10_000, at_once=POLLED_STREAMS, step_ms=STEP_MS)
        page = await asyncio.to_thread(_poll, connection)
        for _ in range(pairs):
            polled += await asyncio.to_thread(_cpu_of_window, server, lambda: _poll(connection))
            unpolled += await asyncio.to_thread(_cpu_of_window, server, lambda: None)
        load.check_held()
    seconds_a_poll = (polled - unpolled) / (pairs * _POLLS_IN_A_WINDOW)
    return {"percent_of_core": seconds_a_poll / _POLL_SECONDS * 100, "page_kib": len(page) / 1024}


def _cpu_of_window(server, action):
    cpu, start = server.frontend_cpu(), time.monotonic()
    for number in range(1, _POLLS_IN_A_WINDOW + 1):
        action()
        time.sleep(max(0, start + number * _POLL_SECONDS - time.monotonic()))
    return server.frontend_cpu() - cpu


def _poll(connection):
    connection.request("GET", "/metrics")
    response = connection.getresponse()
    if response.status == 404:
        raise NotServed("it has no route /metrics")
    if response.status != 200:
        raise BenchError(f"/metrics answered {response.status}")
    return response.read()
