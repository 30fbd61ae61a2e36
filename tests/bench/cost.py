"""The front-end's CPU time for a workload."""

import asyncio
import json
import random
import time
from dataclasses import replace


async def measure(server, workload, quick):
    if quick:
        fields = workload.fields | {"max_tokens": 60}
        workload = replace(workload, requests=min(workload.requests, 2), fields=fields)
    # Conversations are new in each round, or a cache would know even their first request.
    conversations = random.sample(range(10**6), workload.clients)
    bodies = [workload.bodies(server.model, conversation) for conversation in conversations]

    async def client(own):
        return [await server.post(body) for body in own]

    await server.prepare(workload.step_ms, **workload.fields)
    cpu, clock = server.frontend_cpu(), time.perf_counter()
    replies = await asyncio.gather(*map(client, bodies))
    cpu, wall = server.frontend_cpu() - cpu, time.perf_counter() - clock
    return figures([reply.events() for own in replies for reply in own], cpu) | {"wall_s": wall}


def figures(streams, cpu_seconds):
    usages = [json.loads(events[-2].removeprefix(b"data: "))["usage"] for events in streams]
    tokens = sum(usage["completion_tokens"] for usage in usages)
    return {
        "cpu_us_per_token": cpu_seconds / tokens * 1e6,
        "cpu_ms_per_request": cpu_seconds / len(streams) * 1e3,
        "frames_per_token": sum(map(len, streams)) / tokens,
        "prompt_tokens": usages[0]["prompt_tokens"],
        "output_tokens": usages[0]["completion_tokens"],
    }
