"""One front-end's connection to one start of the engine: sequences in, steps out, and a probe for hangs."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core_client import AsyncMPClient

from app.engine.checkpoint import Checkpoint
from app.engine.dispatch import Dispatcher
from app.engine.inputs import Inputs
from app.engine.orders import Order, Receiver
from app.engine.stats import Stats
from app.engine.track import Siblings, Track
from app.engine.wire import Wire
from app.errors import Refusal, unavailable
from app.logs import log_failure
from app.metrics import PROCESSOR_SECONDS

_PROBE_SECONDS = 2


def _engine_lost() -> Refusal:
    return unavailable("The engine stopped and is being restarted. Try again.", "engine_unavailable")


class Engine:
    def __init__(self, client: AsyncMPClient, checkpoint: Checkpoint, inputs: Inputs, stats: Stats) -> None:
        self._client = client
        self._checkpoint = checkpoint
        self._stats = stats
        self._dispatcher = Dispatcher(inputs, stats, self._abort)
        self._aborted: list[str] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._wire: Wire | None = None
        self._closed = False
        self.max_model_len: int = client.vllm_config.model_config.max_model_len
        self.max_num_seqs: int | None = getattr(client.vllm_config.scheduler_config, "max_num_seqs", None)
        self.prepare = inputs.requests
        self.end = self._dispatcher.end
        self.flush_metrics = stats.flush

    def start(self, stall_seconds: float, lost: Callable[[str], None]) -> None:
        self._lost = lost
        self._wire = Wire(self._client, self._dispatcher.deliver, self._failed)
        self._spawn(self._probe(stall_seconds))

    def close(self, refusal: Refusal | None = None) -> None:
        """Fail every sequence at once, and let go of the engine."""
        if self._closed:
            return
        self._closed = True
        for task in self._tasks:
            task.cancel()
        self._dispatcher.fail_all(refusal or _engine_lost())
        self._stats.clear_gauges()
        if self._wire:
            self._wire.close()
        self._client.resources()

    async def submit(
        self, order: Order, requests: Sequence[EngineCoreRequest], receivers: Sequence[Receiver]
    ) -> None:
        if self._closed or self._client.resources.engine_dead:
            raise _engine_lost()
        tracks, siblings = self._dispatcher.tracks, Siblings(order.n)
        engine = self._client.engine_ranks_managed[0]
        for request, receiver in zip(requests, receivers, strict=True):
            tracks[request.request_id] = Track(request.request_id, order, receiver, siblings, engine)
        for request in requests:
            if request.request_id in tracks:
                await self._client.add_request_async(request)

    def _abort(self, sequence_id: str) -> None:
        if not self._aborted and not self._closed:
            self._spawn(self._send_aborts())
        self._aborted.append(sequence_id)

    async def _send_aborts(self) -> None:
        aborted, self._aborted = self._aborted, []
        await self._client.abort_requests_async(aborted)

    async def _probe(self, stall_seconds: float) -> None:
        """A utility call passes the engine's input thread and its step loop, so it finds either hung."""
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            try:
                async with asyncio.timeout(stall_seconds):
                    await self._client.call_utility_all_async("is_scheduler_paused")
                    await self._collect_processor_time()
            except TimeoutError:
                return self._lost(f"The engine was silent for {stall_seconds:g} s.")

    async def _collect_processor_time(self) -> None:
        if self._dispatcher.processors_ran:
            self._dispatcher.processors_ran = False
            with contextlib.suppress(Exception):  # Not every executor has workers that keep time.
                for name, seconds in (await self._checkpoint.processors.take_seconds(self._client)).items():
                    PROCESSOR_SECONDS.labels(name).inc(seconds)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._failed(error)

    def _failed(self, error: BaseException) -> None:
        if not self._closed:
            if not self._client.resources.engine_dead:
                log_failure("talking to the engine", error)
            self._lost("The engine died.")
