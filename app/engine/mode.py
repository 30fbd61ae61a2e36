"""Whether the operator has paused the engine or put it to sleep, as all front-ends must know it."""

import contextlib
import time
from collections.abc import Iterator
from enum import IntEnum
from multiprocessing.sharedctypes import RawArray, RawValue
from typing import Literal

from app.errors import ApiError, unavailable

# The longest that an operator's call may take. Writing a profile takes minutes.
CALL_SECONDS = 1800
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
        self._busy_until[front_end] = time.monotonic() + CALL_SECONDS
        try:
            yield
        finally:
            self._own_calls -= 1
            if not self._own_calls:
                self._busy_until[front_end] = time.monotonic()

    def explains_silence(self, since: float) -> bool:
        """Whether an operator's call has been running at any time after `since`."""
        return bool(max(self._busy_until) > since)
