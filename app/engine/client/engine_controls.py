"""An operator's calls to one launch of the engine: adapters, the prefix cache, pausing and profiling."""

import asyncio
from collections.abc import Sequence
from typing import Any

from vllm.v1.engine.core_client import AsyncMPClient

from app.engine.client.checkpoint import lora_request
from app.engine.engine_request import LoraAdapter
from app.engine.mode import CALL_SECONDS, Activity, EngineMode, PauseMode
from app.errors import ApiError, CallRefused, engine_lost, one_line
from app.json_types import JsonObject


class Controls:
    """Makes the calls, each to all data-parallel ranks.

    Its methods raise `CallRefused` with the engine's reason, or a 503 if the engine is lost meanwhile.
    """

    def __init__(self, client: AsyncMPClient, mode: EngineMode) -> None:
        self._client = client
        self._mode = mode
        self._calls: set[asyncio.Future[list[Any]]] = set()
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for call in self._calls:
            call.cancel()

    async def add_lora(self, adapter: LoraAdapter) -> None:
        if self._mode.activity is Activity.ASLEEP:  # The worker would write to memory that it has given back.
            raise self._mode.error()
        await self._call("add_lora", lora_request(adapter))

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
            await asyncio.wait([call], timeout=CALL_SECONDS)
        if not call.done():
            call.cancel()
            raise ApiError(
                f"The engine has not answered in {CALL_SECONDS} s.", code="engine_error", status=504
            )
        if call.cancelled() or (call.exception() and self._client.resources.engine_dead):
            raise engine_lost()
        if error := call.exception():
            raise CallRefused(one_line(error)[:1000])
        return call.result()
