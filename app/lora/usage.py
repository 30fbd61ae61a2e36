"""`vllm:lora_requests_info`, by which a router sends a request to a replica that has its adapter active."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
from prometheus_client.core import GaugeMetricFamily

# Routers poll as often.
_PUBLISH_SECONDS = 0.05


class AdaptersInUse(NamedTuple):
    """The names of those that have requests, in order."""

    # With a request that has had its first token.
    running: list[str]
    waiting: list[str]


class UsageBoard:
    """A scrape reaches one front-end, so each of the others keeps its part in a file."""

    def __init__(self, folder: Path, front_end: int, count: int, own: Callable[[], AdaptersInUse]) -> None:
        self._files = [folder / f"usage-{index}.json" for index in range(count)]
        self._own_file = self._files.pop(front_end)
        self._own = own
        self._published = AdaptersInUse([], [])

    async def keep_published(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):  # A full disk must not end more than this metric.
                self.publish()
            await asyncio.sleep(_PUBLISH_SECONDS)

    def publish(self) -> None:
        current = self._own()
        if current == self._published:
            return
        self._own_file.parent.mkdir(mode=0o700, exist_ok=True)
        draft = self._own_file.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(current))
        draft.replace(self._own_file)
        self._published = current

    def metric(self, max_loras: int) -> GaugeMetricFamily:
        """vLLM keeps every series that it ever had, and routers take the newest. This has only that one."""
        parts = [self._own()]
        for file in self._files:
            with contextlib.suppress(FileNotFoundError):
                parts.append(msgspec.json.decode(file.read_bytes(), type=AdaptersInUse))
        running = sorted({name for part in parts for name in part.running})
        waiting = sorted({name for part in parts for name in part.waiting})
        family = GaugeMetricFamily(
            "vllm:lora_requests_info",
            "The adapters that have requests. The value is the time.",
            labels=["max_lora", "running_lora_adapters", "waiting_lora_adapters"],
        )
        family.add_metric([str(max_loras), ",".join(running), ",".join(waiting)], time.time())
        return family
