"""Bounds the time from the engine's death until it serves again.

After a GPU fault a driver may hang, and engines on other nodes may never come back. `/health` stays 200
meanwhile, so only the server's exit makes anything replace it.

Starts that fail share one deadline. A search for a culprit has bounds of its own, on each trial and on
their number, so the clock starts anew after each trial.
"""

import math
import time
from collections.abc import Callable
from threading import TIMEOUT_MAX, Timer

from app.logs import logger

# Of the first start's time. That has the same work to do, and often downloads and compiles besides.
_MULTIPLE = 3
_MIN_SECONDS = 120


class RestartDeadline:
    """Made as the first start begins. Its methods are for the supervisor's thread."""

    def __init__(self, timeout: float | None, on_overdue: Callable[[float], None]) -> None:
        """`on_overdue` gets the timeout, in another thread."""
        self._given_timeout = timeout
        self._on_overdue = on_overdue
        self._first_began = time.monotonic()
        # 0 until the first start is over.
        self._timeout = 0.0
        # Set during a restart.
        self._timer: Timer | None = None
        self._due = 0.0
        self._is_in_trial = False

    def note_serving(self) -> None:
        self._settle_timeout()
        self.cancel()

    def note_death(self) -> None:
        """Start the clock, unless the engine has not served since its last death."""
        self._settle_timeout()
        self.end_trial()
        if self._timer is None:
            self._expire_in(self._timeout)

    def postpone(self, seconds: float) -> None:
        """Leave a deliberate pause out of the count."""
        if self._timer:
            self._expire_in(self._due - time.monotonic() + seconds)

    def begin_trial(self, max_seconds: float) -> None:
        self._is_in_trial = True
        self._expire_in(max_seconds + self._timeout)

    def end_trial(self) -> None:
        """Does nothing unless a trial has begun."""
        if self._is_in_trial:
            self._is_in_trial = False
            self._expire_in(self._timeout)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _settle_timeout(self) -> None:
        if self._timeout:
            return
        drawn = max(math.ceil(_MULTIPLE * (time.monotonic() - self._first_began)), _MIN_SECONDS)
        self._timeout = self._given_timeout or drawn
        logger.info(
            "If a restart of the engine takes over %g s, the server exits (--engine-restart-timeout)",
            self._timeout,
        )

    def _expire_in(self, seconds: float) -> None:
        self.cancel()
        self._due = time.monotonic() + seconds
        self._timer = Timer(min(seconds, TIMEOUT_MAX), self._on_overdue, [self._timeout])
        self._timer.daemon = True
        self._timer.start()
