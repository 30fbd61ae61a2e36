"""The front-end's CPU time for a workload."""

import asyncio
import random
import time
from dataclasses import replace

from benchmarks.protocols import Chained


async def measure_cost(server, workload, quick):
    """Every request counts, a conversation's first too."""
    return await _send_conversations(server, workload.protocol, await _prepare(server, workload, quick))


async def measure_turns(server, workload, quick):
    """The figures are of a conversation's later turns. Its first request, which is all new, is set apart."""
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
