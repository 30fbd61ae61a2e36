"""A running server, as the measurements see it: a port, and processes that use CPU and memory."""

import asyncio
import json
from functools import cached_property
from http.client import HTTPConnection

import psutil

from tests.bench.client import BenchError, Exchange
from tests.bench.workloads import chat_body, say


class Server:
    def __init__(self, port, pid, timeline=None):
        self.port = port
        self.timeline = timeline
        self._top = psutil.Process(pid)

    @cached_property
    def model(self):
        """Raises until the server is ready."""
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
        """The front-end's and the engine's. All that is not vLLM's engine process is the front-end."""
        family = [self._top, *self._top.children(recursive=True)]
        engines = [each for each in family if "EngineCore" in " ".join(each.cmdline())]
        if not engines:
            raise BenchError(f"process {self._top.pid} has no engine process")
        return [each for each in family if each not in engines], engines

    def frontend_cpu(self):
        return cpu_seconds(self.processes()[0])

    def frontend_memory(self):
        return sum(each.memory_info().rss for each in self.processes()[0])

    async def post(self, body):
        return await Exchange(body).complete(self.port)

    async def prepare(self, step_ms, **fields):
        """Sets the engine's step time with a request that also warms up the path for `fields`."""
        reply = await self.post(chat_body(self.model, say("warm", step_ms=step_ms), **fields))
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
    return sum(sum(each.cpu_times()[:2]) for each in processes)
