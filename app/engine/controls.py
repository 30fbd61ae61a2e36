"""An operator's control of the engine: adapters, the prefix cache, pausing, sleeping and profiling.

`Controls` makes the calls, from the front-end that was asked. All the front-ends must know what those have
done, such as pause the engine, so that is kept in `EngineMode`, which they share.
"""

import asyncio
import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from itertools import compress
from multiprocessing.sharedctypes import RawArray, RawValue
from typing import TYPE_CHECKING, Any, Literal

from app.engine.engine_request import LoraAdapter
from app.engine.weight_state import Fault, WeightState
from app.errors import ApiError, CallRefused, engine_lost, one_line, unavailable
from app.json_types import JsonObject
from app.logs import logger

if TYPE_CHECKING:
    from vllm.v1.engine.core_client import AsyncMPClient

# The longest that an operator's call may take. Writing a profile takes minutes.
_CALL_SECONDS = 1800
# The aborts of a pause may reach another front-end after the engine has been resumed.
_ABORTS_IN_TRANSIT_SECONDS = 5

# What becomes of the requests that are in the engine.
PauseMode = Literal["abort", "wait", "keep"]
# The parts of the GPU's memory that sleep gives back, and that can be woken one by one.
_SLEEP_TAGS = ("weights", "kv_cache")


class Activity(IntEnum):
    """What the engine does with requests. A higher value is a deeper stop."""

    RUNNING = 0
    # Paused with `mode=keep`: new requests wait in the engine's queue.
    HOLDING = 1
    PAUSED = 2
    # The GPU's memory is given back. The weights are in the host's, or at level 2 discarded.
    ASLEEP = 3


class EngineMode:
    """The engine's `Activity`, its weights' state and the operator's calls, in memory that front-ends share.

    Times are on the monotonic clock, which all processes of a machine share.
    """

    def __init__(self, front_ends: int) -> None:
        self.weights = WeightState(front_ends)
        self._activity = RawValue("i", Activity.RUNNING)
        self._sleeping_tags = RawArray("b", len(_SLEEP_TAGS))
        self._resumed_at = RawValue("d", -_ABORTS_IN_TRANSIT_SECONDS)
        # For each front-end, until when its calls may keep the engine from answering.
        self._busy_until = RawArray("d", front_ends)
        self._own_calls = 0

    @property
    def activity(self) -> Activity:
        return Activity(self._activity.value)

    @property
    def is_running(self) -> bool:
        """Whether the engine works on requests: it is not stopped, and its weights can be used."""
        return not (self._activity.value or self.weights.fault or self.weights.is_writing)

    @property
    def sleeping_tags(self) -> frozenset[str]:
        return frozenset(compress(_SLEEP_TAGS, self._sleeping_tags))

    def set(self, activity: Activity) -> None:
        if activity is Activity.RUNNING and self._activity.value:
            self.note_resumed()
        if activity is not Activity.ASLEEP:
            self.set_sleeping_tags(())
        self._activity.value = activity

    def set_sleeping_tags(self, tags: Collection[str]) -> None:
        self._sleeping_tags[:] = [tag in tags for tag in _SLEEP_TAGS]

    def note_resumed(self) -> None:
        self._resumed_at.value = time.monotonic()

    def check_takes_requests(self) -> None:
        if self._activity.value > Activity.HOLDING:
            raise self.error()
        self.weights.check()

    def error(self) -> ApiError:
        """The 503 for a request that the present activity refuses or has ended."""
        if self.activity is Activity.ASLEEP:
            return unavailable("The engine is asleep. Try again when it is awake.", "engine_asleep")
        if self.weights.fault or (self.weights.is_writing and self.activity is Activity.RUNNING):
            return self.weights.error()
        return unavailable("The engine is paused. Try again when it is resumed.", "engine_paused")

    def explains_abort(self) -> bool:
        """Whether a sequence that the engine aborted unasked was ended by a pause, and not by a signal."""
        return not self.is_running or time.monotonic() < self._resumed_at.value + _ABORTS_IN_TRANSIT_SECONDS

    @contextlib.contextmanager
    def calling(self, front_end: int) -> Iterator[None]:
        """Mark an operator's call as running. The engine does it in its step loop, silent meanwhile."""
        self._own_calls += 1
        self._busy_until[front_end] = time.monotonic() + _CALL_SECONDS
        try:
            yield
        finally:
            self._own_calls -= 1
            if not self._own_calls:
                self._busy_until[front_end] = time.monotonic()

    def explains_silence(self, since: float) -> bool:
        """Whether an operator's call has been running at any time after `since`."""
        return bool(max(self._busy_until) > since)


class Controls:
    """Makes an operator's calls to one launch of the engine, each to all data-parallel ranks.

    Its methods raise `CallRefused` with the engine's reason, or a 503 if the engine is lost meanwhile.
    """

    def __init__(self, client: "AsyncMPClient", mode: EngineMode) -> None:
        self._client = client
        self._mode = mode
        self._calls: set[asyncio.Future[list[Any]]] = set()
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for call in self._calls:
            call.cancel()

    def check_open(self) -> None:
        """Raise a 503 if the engine has been lost. What it had answered before then no longer holds."""
        if self._closed:
            raise engine_lost()

    @property
    def has_fixed_lora_slots(self) -> bool:
        """Whether each adapter must keep one slot, the same in all engines, as their experts share tokens."""
        from vllm.lora.dp_manager import resolve_dp_lora_mode

        config = self._client.vllm_config
        return resolve_dp_lora_mode(config.lora_config, config.parallel_config) is not None

    async def add_lora(self, adapter: LoraAdapter) -> None:
        if self._mode.activity is Activity.ASLEEP:  # The worker would write to memory that it has given back.
            raise self._mode.error()
        self._check_no_update()
        await self.call("add_lora", adapter.for_engine())

    async def remove_lora(self, adapter: LoraAdapter) -> None:
        await self.call("remove_lora", adapter.id)

    async def reset_prefix_cache(self, *, running_too: bool, external_too: bool) -> bool:
        """Empty the prefix cache. Returns false if blocks are still held."""
        return all(await self.call("reset_prefix_cache", running_too, external_too))

    async def reset_mm_cache(self) -> None:
        await self.call("reset_mm_cache")

    async def reset_encoder_cache(self) -> None:
        """Empty the cache of encoded media, and the prefix cache, which has what was computed from them.

        A running request whose encodings are gone would kill the engine, so each is preempted first.
        """
        async with self._mode.weights.turn(self._client.client_index):
            if self._mode.is_running:
                await self.pause("keep", clear_cache=True)
                await self.resume()
            else:
                await self.reset_stopped_caches()

    async def reset_stopped_caches(self) -> None:
        """As `reset_encoder_cache`, for an engine that runs no request."""
        await self.call("reset_prefix_cache", True, True)
        await self.call("reset_encoder_cache")

    async def fail_requests(self) -> None:
        """End the requests of all front-ends, and stop the scheduler, since the weights are wrong."""
        await self.call("pause_generation", "abort", False)

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        if mode == "wait":
            self._check_no_update()
        activity = Activity.HOLDING if mode == "keep" else Activity.PAUSED
        if self._mode.activity is not Activity.ASLEEP:  # It is paused then, and has no cache to clear.
            await self._stop(activity, "pause_generation", mode, clear_cache)

    async def resume(self) -> None:
        if self._mode.activity is Activity.ASLEEP:  # vLLM would schedule a step without its weights.
            raise ApiError("The engine is asleep. Use /wake_up.", code="engine_asleep", status=409)
        self._check_no_update()
        if self._mode.weights.fault:
            raise self._mode.weights.error(status=409)
        await self.call("resume_scheduler")
        self._mode.set(Activity.RUNNING)

    async def sleep(self, level: int, mode: PauseMode, *, reset_connector: bool) -> None:
        async with self._mode.weights.turn(self._client.client_index):
            self._check_no_update()
            before = self._mode.sleeping_tags
            if "weights" in before or (before and not level):
                return
            activity = max(Activity.ASLEEP if level else Activity.HOLDING, self._mode.activity)
            try:
                await self._stop(activity, "sleep", level, mode, reset_connector)
            finally:
                # A call that fails with the scheduler stopped may have done its work in some workers.
                if level and self._mode.activity is Activity.ASLEEP:
                    self._mode.set_sleeping_tags(_SLEEP_TAGS)
                    if level == 2:
                        self._mode.weights.note_fault(Fault.DISCARDED)

    async def wake_up(self, tags: Sequence[str] | None) -> bool:
        """Wake the parts that `tags` names, or all. Returns whether the whole engine is awake."""
        async with self._mode.weights.turn(self._client.client_index):
            self._check_no_update()
            asleep = self._mode.sleeping_tags
            remaining = asleep.difference(tags or _SLEEP_TAGS)
            # It wakes nothing if it is asked for a part that is awake.
            named = tags and ([tag for tag in tags if tag in asleep] or ["scheduling"])
            try:
                # vLLM starts the scheduler when all is awake, and would go on with the requests that it kept.
                if not remaining and self._mode.weights.fault:
                    logger.warning(self._mode.weights.error().message)
                    self._mode.set(Activity.PAUSED)  # They are told of the weights, and not of the sleep.
                    await self.fail_requests()
                is_awake = all(await self.call("wake_up", named))
            except CallRefused:
                if asleep:
                    self._mode.set(Activity.ASLEEP)
                    self._mode.set_sleeping_tags(asleep)
                raise
            self._mode.set_sleeping_tags(remaining)
            if is_awake:
                self._mode.set(Activity.RUNNING)
            return is_awake

    async def start_profile(
        self, prefix: str | None, delay_steps: int | None, max_steps: int | None, options: JsonObject | None
    ) -> None:
        await self.call("profile", True, prefix, delay_steps, max_steps, options)

    async def stop_profile(self) -> None:
        await self.call("profile", False)

    def _check_no_update(self) -> None:
        """Raise a 409 while the workers are writing the weights, when the model must not run."""
        if self._mode.weights.is_writing:
            message = "The weights are being updated. Call /finish_weight_update first."
            raise ApiError(message, code="weights_updating", status=409)

    async def _stop(self, activity: Activity, method: str, *arguments: Any) -> None:
        """Make a call that stops the scheduler.

        The mode is set first, so that no front-end lets a request in, or is surprised by an abort.
        """
        before = self._mode.activity
        self._mode.set(activity)
        try:
            await self.call(method, *arguments)
        except CallRefused:
            if not any(await self.call("is_sleeping")):  # A call may fail after it has paused the scheduler.
                self._mode.set(before)
            raise

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        """Make a utility call. Returns the answer of each data-parallel engine."""
        self.check_open()
        call = asyncio.ensure_future(self._client.call_utility_all_async(method, *arguments))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        with self._mode.calling(self._client.client_index):
            await asyncio.wait([call], timeout=_CALL_SECONDS)
        if not call.done():
            call.cancel()
            raise ApiError(
                f"The engine has not answered in {_CALL_SECONDS} s.", code="engine_error", status=504
            )
        if call.cancelled() or (call.exception() and self._client.resources.engine_dead):
            raise engine_lost()
        if error := call.exception():
            raise CallRefused(one_line(error)[:1000])
        return call.result()
