"""One front-end's connection to one start of the engine: sequences in, and each step out to its receivers."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine.core_client import AsyncMPClient

from app.engine.checkpoint import Checkpoint
from app.engine.inputs import Inputs
from app.engine.logits import processor_failed
from app.engine.orders import Ending, Order, Receiver
from app.engine.stats import Stats
from app.engine.track import Siblings, Track
from app.errors import Refusal, internal_error, unavailable
from app.logs import log_failure
from app.metrics import PROCESSOR_SECONDS

_PROBE_SECONDS = 2


def engine_lost() -> Refusal:
    return unavailable("The engine stopped and is being restarted. Try again.", "engine_unavailable")


class Engine:
    def __init__(self, client: AsyncMPClient, checkpoint: Checkpoint, inputs: Inputs, stats: Stats) -> None:
        config = client.vllm_config
        self.max_model_len: int = config.model_config.max_model_len
        self.max_num_seqs: int | None = getattr(config.scheduler_config, "max_num_seqs", None)
        self.prepare = inputs.requests
        self._client = client
        self._checkpoint = checkpoint
        self._inputs = inputs
        self._stats = stats
        self._tracks: dict[str, Track] = {}
        self._aborted: list[str] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._processors_ran = False
        self._closed = False

    def start(self, stall_seconds: float, lost: Callable[[str], None]) -> None:
        self._lost = lost
        self._spawn(self._read_steps())
        self._spawn(self._probe(stall_seconds))

    def close(self, refusal: Refusal | None = None) -> None:
        """Fail every sequence at once, and let go of the engine."""
        if self._closed:
            return
        self._closed = True
        self._client.resources.engine_dead = True
        for task in self._tasks:
            task.cancel()
        while self._tracks:
            self._fail(next(iter(self._tracks.values())), refusal or engine_lost())
        self._stats.clear_gauges()
        self._client.resources()

    async def submit(
        self, order: Order, requests: Sequence[EngineCoreRequest], receivers: Sequence[Receiver]
    ) -> None:
        if self._closed:
            raise engine_lost()
        siblings, engine = Siblings(order.n), self._client.engine_ranks_managed[0]
        for request, receiver in zip(requests, receivers, strict=True):
            self._tracks[request.request_id] = Track(request.request_id, order, receiver, siblings, engine)
        try:
            for request in requests:
                if request.request_id in self._tracks:
                    await self._client.add_request_async(request)
        except Exception as error:
            if not self._client.resources.engine_dead:
                raise
            raise engine_lost() from error

    def end(self, sequence_id: str, finished: bool) -> None:
        """Stop a sequence that has `finished` at a stop string, or that nobody waits for. Safe to repeat."""
        if track := self._tracks.pop(sequence_id, None):
            self._retire(track, FinishReason.STOP if finished else FinishReason.ABORT)
            self._abort(sequence_id)

    async def _read_steps(self) -> None:
        try:
            while True:
                self._deliver(await self._client.get_output_async())
        except Exception as error:
            if not self._client.resources.engine_dead:
                log_failure("reading the engine", error)
            self._lost("The engine died.")

    def _deliver(self, step: EngineCoreOutputs) -> None:
        tracks, now, tokens, earlier = self._tracks, step.timestamp, 0, []
        for output in step.outputs:
            track = tracks.get(output.request_id)
            if track is None:
                continue
            count = len(output.new_token_ids)
            tokens += count
            track.tokens += count
            before, track.last_token_at = track.last_token_at, now
            try:
                if before:
                    earlier.append(before)
                    if output.finish_reason is None and output.events is None:
                        track.receiver.advance(output.new_token_ids, output.new_logprobs, None)
                        continue
                self._deliver_rare(track, output, step, first=not before)
            except Exception as error:
                log_failure("delivering a token", error)
                self.end(track.id, finished=False)
                track.receiver.fail(internal_error())
        self._stats.step(step, tokens, earlier)

    def _deliver_rare(
        self, track: Track, output: EngineCoreOutput, step: EngineCoreOutputs, first: bool
    ) -> None:
        """A sequence's first or last output, or one that follows a preemption."""
        if output.events:
            self._stats.note_events(track, output)
        if first:
            self._stats.begin(track, output, step)
        reason, ending = output.finish_reason, None
        if reason is not None:
            if refusal := self._failure(track, output):
                return self._fail(track, refusal)
            self._retire(self._tracks.pop(track.id), reason)
            stop_token = output.stop_reason if isinstance(output.stop_reason, int) else None
            ending = Ending(reason is not FinishReason.STOP, stop_token)
        if first:
            track.receiver.begin(track.cached_tokens, output.new_prompt_logprobs_tensors)
        track.receiver.advance(output.new_token_ids, output.new_logprobs, ending)

    def _failure(self, track: Track, output: EngineCoreOutput) -> Refusal | None:
        if output.finish_reason is FinishReason.ABORT:
            return unavailable("The engine gave this request up. Try again.", "engine_unavailable")
        if output.finish_reason is FinishReason.ERROR:
            error = output.error
            if error and error.code == "validation_error":
                return Refusal(error.message[:500], code="invalid_request")
            if error and error.retryable:
                return unavailable("The engine could not run this request now.", "engine_unavailable", 1)
            return Refusal("The engine failed while generating this reply.", code="engine_error", status=500)
        if track.order.sampling.logits_processors and processor_failed(output, self._inputs.failure_token):
            message = "A logits processor that this request chose failed."
            return Refusal(message, param="logits_processors", code="processor_error", status=500)
        return None

    def _fail(self, track: Track, refusal: Refusal) -> None:
        self._retire(self._tracks.pop(track.id), FinishReason.ERROR)
        track.receiver.fail(refusal)

    def _retire(self, track: Track, reason: FinishReason) -> None:
        self._stats.finish(track, reason)
        if track.order.sampling.logits_processors:
            self._processors_ran = True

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
        if self._processors_ran:
            self._processors_ran = False
            with contextlib.suppress(Exception):  # Not every executor has workers that keep time.
                for name, seconds in (await self._checkpoint.processors.take_seconds(self._client)).items():
                    PROCESSOR_SECONDS.labels(name).inc(seconds)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() and not self._closed:
            self._lost("The engine could not be reached.")
