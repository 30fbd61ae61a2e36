"""An operator's control of the engine: adapters, the prefix cache, pausing, sleeping and profiling.

`Controls` makes the calls, from the front-end that was asked. All the front-ends must know what those have
done, such as pause the engine, so that is kept in `EngineMode`, which they share.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from enum import IntEnum
from multiprocessing.sharedctypes import RawArray, RawValue
from typing import TYPE_CHECKING, Any, Literal

from app.engine.engine_request import LoraAdapter
from app.errors import ApiError, CallRefused, engine_lost, one_line, unavailable
from app.json_types import JsonObject

if TYPE_CHECKING:
    from vllm.v1.engine.core_client import AsyncMPClient

# The longest that an operator's call may take. Writing a profile takes minutes.
_CALL_SECONDS = 1800
# The aborts of a pause may reach another front-end after the engine has been resumed.
_ABORTS_IN_TRANSIT_SECONDS = 5

# What becomes of the requests that are in the engine.
PauseMode = Literal["abort", "wait", "keep"]


class Activity(IntEnum):
    """What the engine does with requests. A higher value is a deeper stop."""

    RUNNING = 0
    # Paused with `mode=keep`: new requests wait in the engine's queue.
    HOLDING = 1
    PAUSED = 2
    # The weights are in the host's memory, and the GPU's is given back.
    ASLEEP = 3


class EngineMode:
    """The engine's `Activity` and the operator's running calls, in memory that all front-ends share.

    Times are on the monotonic clock, which all processes of a machine share.
    """

    def __init__(self, front_ends: int) -> None:
        self._activity = RawValue("i", Activity.RUNNING)
        self._resumed_at = RawValue("d", -_ABORTS_IN_TRANSIT_SECONDS)
        # For each front-end, until when its calls may keep the engine from answering.
        self._busy_until = RawArray("d", front_ends)
        self._own_calls = 0

    @property
    def activity(self) -> Activity:
        return Activity(self._activity.value)

    @property
    def is_running(self) -> bool:
        return not self._activity.value

    def set(self, activity: Activity) -> None:
        if activity is Activity.RUNNING and not self.is_running:
            self._resumed_at.value = time.monotonic()
        self._activity.value = activity

    def check_takes_requests(self) -> None:
        if self._activity.value > Activity.HOLDING:
            raise self.error()

    def error(self) -> ApiError:
        """The 503 for a request that the present activity refuses or has ended."""
        if self.activity is Activity.ASLEEP:
            return unavailable("The engine is asleep. Try again when it is awake.", "engine_asleep")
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

    @property
    def has_fixed_lora_slots(self) -> bool:
        """Whether each adapter must keep one slot, the same in all engines, as their experts share tokens."""
        from vllm.lora.dp_manager import resolve_dp_lora_mode

        config = self._client.vllm_config
        return resolve_dp_lora_mode(config.lora_config, config.parallel_config) is not None

    async def add_lora(self, adapter: LoraAdapter) -> None:
        if self._mode.activity is Activity.ASLEEP:  # The worker would write to memory that it has given back.
            raise self._mode.error()
        await self._call("add_lora", adapter.for_engine())

    async def remove_lora(self, adapter: LoraAdapter) -> None:
        await self._call("remove_lora", adapter.id)

    async def reset_prefix_cache(self, *, running_too: bool, external_too: bool) -> bool:
        """Empty the prefix cache. Returns false if blocks are still held."""
        return all(await self._call("reset_prefix_cache", running_too, external_too))

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        activity = Activity.HOLDING if mode == "keep" else Activity.PAUSED
        if self._mode.activity is not Activity.ASLEEP:  # It is paused then, and has no cache to clear.
            await self._stop(activity, "pause_generation", mode, clear_cache)

    async def resume(self) -> None:
        if self._mode.activity is Activity.ASLEEP:  # vLLM would schedule a step without its weights.
            raise ApiError("The engine is asleep. Use /wake_up.", code="engine_asleep", status=409)
        await self._call("resume_scheduler")
        self._mode.set(Activity.RUNNING)

    async def sleep(self, level: int, mode: PauseMode, *, reset_connector: bool) -> None:
        activity = Activity.ASLEEP if level else Activity.HOLDING
        if self._mode.activity is not Activity.ASLEEP:
            await self._stop(max(activity, self._mode.activity), "sleep", level, mode, reset_connector)

    async def wake_up(self, tags: Sequence[str] | None) -> bool:
        """Wake the parts that `tags` names, or all. Returns whether the whole engine is awake."""
        is_awake = all(await self._call("wake_up", tags))
        if is_awake:
            self._mode.set(Activity.RUNNING)
        return is_awake

    async def start_profile(
        self, prefix: str | None, delay_steps: int | None, max_steps: int | None, options: JsonObject | None
    ) -> None:
        await self._call("profile", True, prefix, delay_steps, max_steps, options)

    async def stop_profile(self) -> None:
        await self._call("profile", False)

    async def _stop(self, activity: Activity, method: str, *arguments: Any) -> None:
        """Make a call that stops the scheduler.

        The mode is set first, so that no front-end lets a request in, or is surprised by an abort.
        """
        before = self._mode.activity
        self._mode.set(activity)
        try:
            await self._call(method, *arguments)
        except CallRefused:
            if not any(await self._call("is_sleeping")):  # A call may fail after it has paused the scheduler.
                self._mode.set(before)
            raise

    async def _call(self, method: str, *arguments: Any) -> list[Any]:
        if self._closed:
            raise engine_lost()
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
