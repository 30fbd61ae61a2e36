"""The bounds that hold for any work on a request, wherever in the code it is done.

`app/api/http/gate.py` gives each request a `Work`, and cancels the request's task if its client leaves. Code
below finds that `Work` in its context, so nothing has to pass it along:

- `in_thread` runs what would hold up the event loop, and `checkpoint` stops it once it has been cancelled.
- `reserve` counts memory against the server's limit, before it is taken.
- `FairSemaphore` shares out anything scarce, so that one sender's queue is nobody else's.
"""

import asyncio
import contextvars
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from threading import Event
from typing import Protocol, TypeVar, TypeVarTuple
from weakref import WeakKeyDictionary

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# Each busy thread takes its turn at the interpreter's lock before the event loop has it again.
_THREADS = 6
_THREADS_PER_SENDER = 4


class Memory(Protocol):
    """One request's part of `--max-queued-body-bytes`."""

    def add(self, size: int) -> None:
        """Count `size` more bytes. Raises a 503 if there is no room."""

    def remove(self, size: int | None = None) -> None:
        """Give back `size` bytes, or else all."""


@dataclass(slots=True)
class Work:
    """The request that the current task or thread works for: its sender, and its share of memory."""

    # The key or, on a server without keys, the address.
    sender: Hashable
    memory: Memory
    # Whether it has changed something, so that it must be neither cancelled nor refused any more.
    is_committed: bool = False


class Abandoned(BaseException):
    """Unwinds a thread whose result nobody waits for. Like a cancellation, it passes `except Exception`."""


CURRENT: contextvars.ContextVar[Work | None] = contextvars.ContextVar("work", default=None)
_CANCELLED: contextvars.ContextVar[Event | None] = contextvars.ContextVar("cancelled", default=None)


def current_sender() -> Hashable:
    """The sender of the current request, or None outside any."""
    work = CURRENT.get()
    return work.sender if work else None


def reserve(size: int) -> None:
    """Count `size` bytes until the request has its prompts or ends. Raises a 503 if there is no room.

    Any thread that has the request's context may call this.
    """
    if work := CURRENT.get():
        work.memory.add(size)


@contextmanager
def reserved(size: int) -> Iterator[None]:
    """Count `size` bytes until the block ends. Raises a 503 if there is no room."""
    reserve(size)
    try:
        yield
    finally:
        if work := CURRENT.get():
            work.memory.remove(size)


def release_reserved() -> None:
    """Give back all that the request has reserved. Once it has its prompts, admission bounds it."""
    if work := CURRENT.get():
        work.memory.remove()


def commit() -> None:
    """Let the request run to its end even if its client leaves. Call it before a change that lasts."""
    if work := CURRENT.get():
        work.is_committed = True


def checkpoint() -> None:
    """Raise `Abandoned` if this thread's work has been cancelled. Call it in every long loop."""
    if (cancelled := _CANCELLED.get()) and cancelled.is_set():
        raise Abandoned


class FairSemaphore:
    """A semaphore whose next free permit goes to the waiting sender that holds the fewest.

    No sender holds more than `per_sender`, so some are left for a sender that has yet to come.
    """

    def __init__(self, count: int, per_sender: int) -> None:
        self._free = count
        self._per_sender = per_sender
        self._held = Counter[Hashable]()
        # A sender that has been served moves to the end.
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def held(self, sender: Hashable = None) -> AsyncIterator[None]:
        """Hold a permit for `sender`, or else for the sender of the current request."""
        if sender is None:
            sender = current_sender()
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(sender, deque()).append(turn)
        self._grant()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._free += 1
                self._held[sender] -= 1
                if not self._held[sender]:
                    del self._held[sender]
                self._grant()

    def _grant(self) -> None:
        while self._free and self._waiting:
            sender = min(self._waiting, key=self._held.__getitem__)
            if self._held[sender] >= self._per_sender:
                return
            turns = self._waiting.pop(sender)
            turn = turns.popleft()
            if turns:
                self._waiting[sender] = turns
            if not turn.cancelled():
                self._free -= 1
                self._held[sender] += 1
                turn.set_result(None)


_pool = ThreadPoolExecutor(thread_name_prefix="work", max_workers=4 * _THREADS)
_semaphores = WeakKeyDictionary[asyncio.AbstractEventLoop, FairSemaphore]()


async def in_thread(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Run `function` in a thread, when it is this sender's turn. `in_executor` says how it is cancelled."""
    loop = asyncio.get_running_loop()
    if loop not in _semaphores:
        _semaphores[loop] = FairSemaphore(_THREADS, _THREADS_PER_SENDER)
    async with _semaphores[loop].held():
        return await in_executor(_pool, function, *arguments)


async def in_executor(
    executor: Executor, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Run `function` on one of the executor's threads, in the current request's context.

    If this is cancelled, `function` stops at its next `checkpoint`. The cancellation waits for that, so the
    request gives nothing back that its thread still uses.
    """
    cancelled, context = Event(), contextvars.copy_context()
    context.run(_CANCELLED.set, cancelled)
    job = asyncio.get_running_loop().run_in_executor(executor, lambda: context.run(function, *arguments))
    try:
        await asyncio.wait([job])
        return job.result()
    except asyncio.CancelledError:
        cancelled.set()
        await asyncio.gather(job, return_exceptions=True)
        raise
    finally:
        del job  # An error's traceback leads here, and the cycle would keep the request's data.
