"""Runs blocking work in threads, and stops waiting for it when the database has stalled."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TypeVar

from app.store.database.transaction import PROGRESS_ROWS
from app.work import FairSemaphore

Value = TypeVar("Value")

_STALLED_SECONDS = 0.5
_CHECK_SECONDS = 0.25


class Job:
    """The link between a thread's work and the task that waits for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._interrupt: Callable[[], None] | None = None
        self._rows = 0
        self.abandoned = False
        # When its clock started. None while it is in the queue.
        self.timed_from: float | None = None

    def note_rows(self, rows: int) -> None:
        """`rows` counts from the start of the attempt, so an attempt that only repeats one gains no time."""
        if rows >= self._rows + PROGRESS_ROWS:
            self._rows = rows
            self.timed_from = monotonic()

    @contextlib.contextmanager
    def interruptible_by(self, interrupt: Callable[[], None]) -> Iterator[None]:
        with self._lock:
            self.check()
            self._interrupt = interrupt
        try:
            yield
        finally:
            with self._lock:
                self._interrupt = None

    def check(self) -> None:
        """What a client has been told has failed must not be done later."""
        if self.abandoned:
            raise TimeoutError

    def abandon(self) -> None:
        with self._lock:
            self.abandoned = True
            if self._interrupt:
                with contextlib.suppress(OSError):
                    self._interrupt()


class JobQueue:
    """A queue with threads of its own, so that one kind of work never waits for another.

    Senders take turns in it, and none has all of its places. A job runs in its request's context.

    The timeout is for a database that hangs, not for a burst of requests. So the clock of a job that is
    still in the queue starts again whenever another job succeeds.

    A request that waits holds its place in admission, which requests without a store need too. So once a job
    has timed out, and until one succeeds, only one at a time gets the whole timeout.
    """

    def __init__(self, name: str, threads: int, timeout: float) -> None:
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix=f"store-{name}")
        # With a single thread, a second job stands ready so that the thread needn't wait for the event loop.
        per_sender = max(threads - 1, 2)
        self._slots = FairSemaphore(per_sender + 1, per_sender)
        self._timeout = timeout
        self._last_success = 0.0
        self._is_stalled = False
        self._waiting = 0

    async def run(self, function: Callable[[Job], Value]) -> Value:
        """Raises `TimeoutError` when it gives up."""
        job = Job()
        queued_at = monotonic()

        def in_thread() -> Value:
            job.timed_from = max(queued_at, self._last_success)
            result = function(job)
            self._last_success = monotonic()
            self._is_stalled = False
            return result

        async def in_turn() -> Value:
            async with self._slots.held():
                job.check()
                return await asyncio.wrap_future(
                    self._threads.submit(contextvars.copy_context().run, in_thread)
                )

        future = asyncio.create_task(in_turn())
        is_alone = not self._waiting
        # Time in which this process stood still, as it does while a tokenizer loads, isn't the database's.
        own_delay = 0.0
        self._waiting += 1
        try:
            while not future.done():
                timeout = self._timeout
                if self._is_stalled and not is_alone:
                    timeout = min(timeout, _STALLED_SECONDS)
                since = job.timed_from or max(queued_at, self._last_success)
                seconds_left = since + timeout + own_delay - monotonic()
                if seconds_left <= 0:
                    self._is_stalled = True
                    raise TimeoutError
                seconds = min(seconds_left, _CHECK_SECONDS)
                due = monotonic() + seconds
                await asyncio.wait([future], timeout=seconds)
                own_delay += max(monotonic() - due, 0)
            return future.result()
        finally:
            self._waiting -= 1
            if future.cancel():
                job.abandon()
            del future  # An error's traceback leads here, and the cycle would keep the request's data.

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
