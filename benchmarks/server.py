"""A running server, as the measurements see it: a port, and processes that use CPU and memory."""

import asyncio
import json
import time
from contextlib import suppress
from functools import cached_property
from http.client import HTTPConnection

import psutil

from benchmarks.client import BenchError, Exchange
from benchmarks.protocols import Chat
from benchmarks.workloads import say


class Server:
    def __init__(self, port, pid, timeline=None, log=None):
        self.port = port
        self.timeline = timeline
        self.log = log
        self._top = psutil.Process(pid)

    @cached_property
    def model(self):
        return self.check_ready()

    def check_ready(self):
        """Returns the model's name, or raises."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=10)
        try:
            connection.request("GET", "/v1/models")
            response = connection.getresponse()
            if response.status != 200:
                raise BenchError(f"/v1/models answered {response.status}")
            return json.load(response)["data"][0]["id"]
        finally:
            connection.close()

    def processes(self):
        """The front-end's and the engine's. All that is not vLLM's engine process is the front-end.

        vLLM gives that process its title, be it one of its own or the one that read the flags.
        """
        family, engines = [], []
        for each in (self._top, *self._top.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):  # A grammar's process lives for a moment.
                if "EngineCore" in " ".join(each.cmdline()):
                    engines.append(each)
                family.append(each)
        if not engines:
            raise BenchError(f"process {self._top.pid} has no engine process")
        return [each for each in family if each not in engines], engines

    def frontend_cpu(self):
        return cpu_seconds(self.processes()[0])

    def cpu_with_ended_children(self):
        """The front-end's and the engine's. Linux adds a child's time to its parent's when that reaps it."""
        return [cpu_seconds(part) + sum(map(_cpu_of_ended_children, part)) for part in self.processes()]

    def frontend_memory(self):
        return sum(each.memory_info().rss for each in self.processes()[0])

    async def post(self, body, protocol=Chat):
        return await Exchange(body, protocol=protocol).complete(self.port)

    async def prepare(self, step_ms, protocol=Chat, **fields):
        """Sets the engine's step time with a request that also warms up the path for `fields`."""
        messages = [{"role": "user", "content": say("warm", step_ms=step_ms)}]
        reply = await self.post(protocol.body(self.model, messages, **fields), protocol)
        reply.events()

    async def settle(self):
        """Waits until the server has finished with earlier load, for 10 seconds at most."""
        frontend, engines = self.processes()
        for _ in range(50):
            before = cpu_seconds(frontend + engines)
            await asyncio.sleep(0.2)
            if cpu_seconds(frontend + engines) - before < 0.015:
                return


def cpu_seconds(processes):
    """From each process's CPU clock, whose id Linux derives from the pid. psutil counts in steps of 10 ms."""
    total = 0
    for each in processes:
        with suppress(OSError):  # It has ended since it was listed.
            total += time.clock_gettime(~each.pid << 3 | 2)
    return total


def _cpu_of_ended_children(process):
    try:
        times = process.cpu_times()
    except psutil.NoSuchProcess:
        return 0
    return times.children_user + times.children_system
