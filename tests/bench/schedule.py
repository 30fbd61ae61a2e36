"""What is measured, on which server, in which order."""

import asyncio
import gc
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import uvloop

from tests.bench import cost, latency, memory, throughput
from tests.bench.workloads import LENGTHS, WORKLOADS

# Memory is first: later, new streams would fit into what earlier ones had freed.
SECTIONS = ("memory", "cost", "length", "latency", "throughput")
_MEASUREMENT_SECONDS = 180


@dataclass(frozen=True)
class Measurement:
    section: str
    case: str
    server: str
    take: Callable


def _cases(section, workloads):
    return {
        "memory": {"open streams": memory.measure},
        "cost": {name: partial(cost.measure, workload=WORKLOADS[name]) for name in workloads},
        "length": {name: partial(cost.measure, workload=each) for name, each in LENGTHS.items()},
        "latency": {
            name: partial(latency.measure, long_prompt_tokens=n) for name, n in latency.CASES.items()
        },
        "throughput": {"one token a step": throughput.measure},
    }[section]


def plan(sections, workloads, servers, rounds, slow_rounds):
    """Servers take turns at each case, and the order turns round, so that drift favours none."""

    def rounds_of(section, case, server):
        if section == "memory":
            return 1
        return rounds if section == "cost" and case != "long-tool" and server != "vllm" else slow_rounds

    return [
        Measurement(section, case, server, take)
        for section in SECTIONS
        if section in sections
        for number in range(max(rounds, slow_rounds))
        for case, take in _cases(section, workloads).items()
        for server in (servers[::-1] if number % 2 else servers)
        if number < rounds_of(section, case, server)
    ]


def run(measurement, server, quick):
    """The record of one measurement. A failure is recorded too, and stops nothing else."""
    record = {"section": measurement.section, "case": measurement.case, "server": measurement.server}
    print(", ".join(record.values()), end=" ... ", file=sys.stderr, flush=True)
    start = time.monotonic()
    gc.collect()
    gc.disable()  # A pause of the load generator would look like one of the server.
    try:
        record["figures"] = uvloop.run(_take(measurement, server, quick))
    except Exception as error:
        record["error"] = f"{type(error).__name__}: {error}".removesuffix(": ")
    finally:
        gc.enable()
    print(record.get("error", f"{time.monotonic() - start:.0f} s"), file=sys.stderr)
    return record


async def _take(measurement, server, quick):
    try:
        async with asyncio.timeout(_MEASUREMENT_SECONDS):
            return await measurement.take(server, quick=quick)
    finally:
        await server.settle()  # The next server must have the cores to itself.
