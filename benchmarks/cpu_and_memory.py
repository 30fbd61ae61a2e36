"""Measures a server's CPU time and memory: for a workload, strict tools, /metrics and open streams."""

import asyncio
import json
import random
import statistics
import time
import uuid
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection

from benchmarks.client import BenchError, Chained, NotServed
from benchmarks.load import STEP_MS, Load, times_of
from benchmarks.workloads import AGENT_TOOLS, chat_body
from tests.support.replay import say

TOOL_COUNTS = {"1 tool": 1, "20 tools": 20}
_STRICT_REQUESTS = 8
_WORD = "tide"
_ANSWER = say(f"<think>\n {_WORD}\n</think>\n\nYes.")

# They keep the page changing, and are few enough that `vllm serve` has time to spare.
POLLED_STREAMS = 16
_POLL_SECONDS = 0.05
_POLLS_IN_A_WINDOW = 20

# Steps are slow, so that no server is behind and holding tokens.
_MEMORY_STREAMS, _SLOW_STEP_MS = 1000, 1000


async def measure_cost(server, workload, quick):
    """The front-end's CPU time for a workload. Every request counts, a conversation's first too."""
    return await _send_conversations(server, workload.protocol, await _prepare(server, workload, quick))


async def measure_turns(server, workload, quick):
    """The CPU time of a conversation's later turns, and apart from it that of its first request."""
    conversations = await _prepare(server, workload, quick)
    first = await _send_conversations(server, workload.protocol, [bodies[:1] for bodies in conversations])
    later = await _send_conversations(server, workload.protocol, [bodies[1:] for bodies in conversations])
    return later | {"first_cpu_ms": first["cpu_ms_per_request"]}


async def _prepare(server, workload, quick):
    """Warms the server up, and returns the bodies that each client will send."""
    if quick:
        fields = workload.fields | {workload.protocol.limit_field: 60}
        workload = replace(workload, requests=min(workload.requests, 2), fields=fields)
    # Conversations are new in each round, or a cache would know even their first request.
    numbers = random.sample(range(10**6), workload.clients)
    conversations = [workload.bodies(server.model, number) for number in numbers]
    await server.prepare(workload.step_ms, workload.protocol, **workload.fields)
    return conversations


async def _send_conversations(server, protocol, conversations):
    async def client(bodies):
        replies = []
        for body in bodies:
            if replies and protocol is Chained:
                body = Chained.continuing(body, replies[-1].events())
            replies.append(await server.post(body, protocol))
        return replies

    cpu, clock = server.frontend_cpu(), time.perf_counter()
    replies = await asyncio.gather(*map(client, conversations))
    cpu, wall = server.frontend_cpu() - cpu, time.perf_counter() - clock
    return _cost_figures([reply.events() for own in replies for reply in own], protocol, cpu) | {
        "wall_s": wall
    }


def _cost_figures(streams, protocol, cpu_seconds):
    usages = list(map(protocol.usage, streams))
    tokens = sum(usage.output_tokens for usage in usages)
    return {
        "cpu_us_per_token": cpu_seconds / tokens * 1e6,
        "cpu_ms_per_request": cpu_seconds / len(streams) * 1e3,
        "frames_per_token": sum(map(len, streams)) / tokens,
        **usages[0]._asdict(),
    }


async def measure_strict_tools(server, tool_count, quick):
    """What strict tools cost when their schemas are new, and when they were seen before.

    Requests go one at a time, to an engine that steps as fast as it can.
    """
    await server.prepare(step_ms=0, tools=_new_tools(tool_count))
    requests = 2 if quick else _STRICT_REQUESTS
    bodies = [chat_body(server.model, _ANSWER, tools=_new_tools(tool_count)) for _ in range(requests)]
    new = await _send_one_by_one(server, bodies)
    seen = await _send_one_by_one(server, bodies[-1:] * requests)
    figures = new | {f"seen_{name}": value for name, value in seen.items()}
    return figures | {"enforced": await _is_enforced(server)}


def _new_tools(count):
    """A coding agent's tools, each with one more parameter, whose name no cache has seen."""
    tools = []
    for tool in AGENT_TOOLS[:count]:
        schema = tool["function"]["parameters"]
        properties = schema["properties"] | {f"note_{uuid.uuid4().hex[:8]}": {"type": "string"}}
        schema = schema | {"properties": properties, "required": list(properties)}
        tools.append(tool | {"function": tool["function"] | {"parameters": schema, "strict": True}})
    return tools


async def _send_one_by_one(server, bodies):
    await server.settle()
    before = server.cpu_with_ended_children()
    replies = [await server.post(body) for body in bodies]
    await server.settle()
    after = server.cpu_with_ended_children()
    frontend, engine = ((b - a) / len(bodies) * 1e3 for a, b in zip(before, after, strict=True))
    return {
        "first_token_ms": statistics.median(map(_seconds_to_first_token, replies)) * 1e3,
        "frontend_cpu_ms": frontend,
        "engine_cpu_ms": engine,
        "cpu_ms": frontend + engine,
    }


def _seconds_to_first_token(reply):
    reply.events()
    return times_of(_WORD.encode(), reply.reads, reply.read_times)[0] - reply.sent


async def _is_enforced(server):
    """A server that ignores `strict` is cheap. Under a grammar, the engine ends a script that breaks it."""
    call = {"name": AGENT_TOOLS[0]["function"]["name"], "arguments": {"unknown": _WORD}}
    script = say(f"<think>\n\n</think>\n\n<tool_call>\n{json.dumps(call)}\n</tool_call>")
    reply = await server.post(chat_body(server.model, script, tools=_new_tools(1)))
    try:
        return not any(_WORD.encode() in event for event in reply.events())
    except BenchError:
        return True


async def measure_polling(server, quick):
    """The share of a core that a front-end spends on a router that polls /metrics.

    Seconds with polls alternate with seconds without, and the difference is what polling costs.
    """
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


async def measure_stream_memory(server, quick):
    """The front-end's memory for each open stream.

    A first lot of streams fills the room that start-up left free, and the second lot is counted.
    """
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
    """The memory of all processes after one request, as PSS, which counts a shared page once."""
    await server.prepare(step_ms=0)
    await server.settle()
    frontend, engine = (sum(each.memory_full_info().pss for each in part) for part in server.processes())
    return {"pss_mb": (frontend + engine) / 1e6, "frontend_mb": frontend / 1e6, "engine_mb": engine / 1e6}
