"""Runs queries in transactions, off the event loop and within the store's timeout.

Whatever goes wrong becomes an `ApiError`, without a long wait.
"""

import asyncio
import contextlib
import contextvars
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Concatenate, ParamSpec, TypeVar

from prometheus_client import Counter
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from app import work
from app.errors import ApiError, StartupError, unavailable
from app.logs import logger
from app.settings import Settings
from app.store.database.migrations import migrate
from app.store.database.sql_backend import EXPECTED_LOCATION, Access, ErrorKind, StoreBackend
from app.store.database.sqlite import SqliteBackend
from app.store.database.transaction import PROGRESS_ROWS, Transaction
from app.store.quotas import WITHOUT_STORE, StoreFull, StoreLimits
from app.work import FairSemaphore

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Query = Callable[Concatenate[Transaction, Arguments], Result]

_READERS = 4
_RETRY_PAUSE_SECONDS = 0.002
_ERASE_PAUSE_SECONDS = 0.02
# The timeout of all jobs but one, while the database is known to hang.
_STALLED_SECONDS = 0.5
# How often a waiting task looks at its job's clock.
_CHECK_SECONDS = 0.25

# SQLAlchemy's URLs may name a driver after the plus.
_POSTGRES = re.compile(r"postgres(ql)?(\+\w+)?://", re.IGNORECASE)
_SQLITE = re.compile(r"sqlite3?(\+\w+)?:///?", re.IGNORECASE)
_NO_PATH = re.compile(
    r"://|^postgres(ql)?:|(^|\s)(host|dbname|password)=|^(|:memory:|on|off|true|false)$", re.IGNORECASE
)

_EVICTIONS = Counter("prefrontal_store_evictions", "Entries removed early, to keep the size limit.")
_FAILURES = Counter("prefrontal_store_failures", "Transactions of the store that failed.", ["reason"])
# Prometheus sees no increase in a series that begins at its first failure.
for _reason in ("store_full", "store_unavailable"):
    _FAILURES.labels(_reason)


class Database:
    """The store's database. It runs each query in a transaction, and tries again where that may help."""

    def __init__(self, settings: Settings, limits: StoreLimits) -> None:
        """Open and migrate it. Raises `StartupError` if it can't work, but not if it is only out of reach."""
        assert settings.store
        self._settings = settings
        self._limits = limits
        timeout = settings.store_timeout
        self._backend = backend_for(settings.store, timeout)
        self._reads = JobQueue("read", _READERS, timeout)
        self._writes = JobQueue("write", self._backend.writers, timeout)
        self._renewals = JobQueue("renew", 1, timeout)
        # The format is checked again after any failure, since another database may have come back.
        self._is_migrated = False
        # The kinds of access that failed last time. The log gets one line for an outage, and one for its end.
        self._failing: set[Access] = set()
        # Whether the files may hold text that was deleted or never committed. The last run may leave some.
        self._needs_erasing = True
        self._migrate_at_start_up()

    async def read(
        self, query: Query[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Run `query` in a read transaction, which stops if its request is cancelled.

        `query` must reserve memory for a text before it loads it.
        """
        return await self._run(self._reads, "read", lambda tx: query(tx, *args, **kwargs))

    async def write(
        self, query: Query[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Run `query` and commit it. It may run several times, and all but the last are undone."""
        work.commit()
        return await self._run(self._writes, "write", lambda tx: query(tx, *args, **kwargs))

    async def write_ahead_of_others(self, query: Callable[[Transaction], Result]) -> Result:
        """Write without waiting behind other writes. It is for leases, which must not run out in a queue."""
        return await self._run(self._renewals, "write", query)

    async def erase(self, seconds: float = 0) -> None:
        """Take deleted text out of the files. A reader may be in the way, so it tries for that long."""
        deadline = monotonic() + seconds
        while self._backend.can_erase and self._needs_erasing:
            with contextlib.suppress(DBAPIError, TimeoutError):
                await self._writes.run(self._erase)
            if not self._needs_erasing or monotonic() >= deadline:
                return
            await asyncio.sleep(_ERASE_PAUSE_SECONDS)

    def close(self) -> None:
        for queue in (self._reads, self._writes, self._renewals):
            queue.close()
        self._backend.engine.dispose()

    def _erase(self, job: "Job") -> None:
        if self._needs_erasing and self._is_migrated:
            with self._backend.writing(), self._backend.engine.connect() as connection:
                self._needs_erasing = not self._backend.erase(connection)

    def _migrate_at_start_up(self) -> None:
        """Try to migrate until the timeout. That doesn't break off a migration, which may take long."""
        job, name = Job(), self._backend.name
        timer = threading.Timer(self._settings.store_timeout, setattr, (job, "abandoned", True))
        timer.start()
        try:
            self._attempt_until_done(job, "read", lambda tx: None)
        except DBAPIError as error:
            if self._kind_of(error) is ErrorKind.MISCONFIGURED:
                raise StartupError(f"--store: can't use {name}: {self._cause(error)}.") from None
            self._note_failure("read", error)
        except TimeoutError as error:
            self._note_failure("read", error)
        else:
            logger.info("Responses are stored in %s", name)
        finally:
            timer.cancel()

    async def _run(self, queue: "JobQueue", access: Access, query: Callable[[Transaction], Result]) -> Result:
        try:
            result = await queue.run(partial(self._attempt_until_done, access=access, query=query))
        except (DBAPIError, TimeoutError, StartupError) as error:
            raise self._note_failure(access, error) from None
        except StoreFull as error:
            _FAILURES.labels(error.reason).inc()
            raise
        if access in self._failing:
            self._failing.remove(access)
            logger.info("The store can be %s again", "read" if access == "read" else "written")
        return result

    def _attempt_until_done(
        self, job: "Job", access: Access, query: Callable[[Transaction], Result]
    ) -> Result:
        """Run and commit `query` in this thread, again after each conflict or stale connection."""
        has_reconnected = False
        while True:
            job.check()
            committing = False
            try:
                self._migrate(job)
                with self._transaction(job, access) as transaction:
                    result = query(transaction)
                    transaction.record_size()
                    job.check()
                    committing = True
                    transaction.connection.commit()
            except DBAPIError as error:
                kind = self._kind_of(error)
                # A pooled connection may have died while it was idle. A commit that breaks may have counted.
                is_stale = error.connection_invalidated and not committing
                if kind is ErrorKind.READ_ONLY and not has_reconnected:
                    self._backend.forget_connections()
                    has_reconnected = True
                elif not is_stale and kind is not ErrorKind.CONFLICT:
                    raise
                time.sleep(_RETRY_PAUSE_SECONDS)
            else:
                _EVICTIONS.inc(transaction.evictions)
                return result

    def _migrate(self, job: "Job") -> None:
        if not self._is_migrated:
            with self._connection(job) as connection:
                migrate(connection, self._backend)
            self._is_migrated = True

    @contextlib.contextmanager
    def _connection(self, job: "Job") -> Iterator[Connection]:
        with (
            self._backend.engine.connect() as connection,
            self._backend.interrupter(connection) as interrupt,
            job.interruptible_by(interrupt),
        ):
            yield connection

    @contextlib.contextmanager
    def _transaction(self, job: "Job", access: Access) -> Iterator[Transaction]:
        """Open a transaction, which is undone unless the block commits it."""
        backend, writes = self._backend, access != "read"
        with backend.writing() if writes else contextlib.nullcontext(), self._connection(job) as connection:
            connection.begin()
            now = backend.begin(connection, access)
            transaction = Transaction(connection, backend, self._settings, self._limits, job.note_rows, now)
            try:
                yield transaction
            finally:
                # What a large write had put in the log stays there when it is undone.
                if transaction.has_deleted or (writes and connection.in_transaction()):
                    self._needs_erasing = True

    def _note_failure(self, access: Access, error: Exception) -> ApiError:
        """Log and count a failure, and return the client's error. Only the log gets the driver's words."""
        self._is_migrated = False
        self._backend.forget_connections()
        if access not in self._failing:
            self._failing.add(access)
            logger.warning("Can't %s the store, %s: %s", access, self._backend.name, self._cause(error))
        if self._kind_of(error) is ErrorKind.FULL:
            failure: ApiError = StoreFull("its database has no space left")
        else:
            state = "is locked or not answering" if isinstance(error, TimeoutError) else "is unavailable"
            failure = unavailable(f"The store {state}. Try again. {WITHOUT_STORE}", "store_unavailable")
        _FAILURES.labels(failure.reason).inc()
        return failure

    def _kind_of(self, error: Exception) -> ErrorKind:
        if isinstance(error, DBAPIError) and error.orig:
            return self._backend.classify(error.orig)
        return ErrorKind.UNREACHABLE

    def _cause(self, error: Exception) -> str:
        if isinstance(error, DBAPIError) and error.orig:
            return self._backend.describe(error.orig)
        return str(error) or f"it was locked or silent for {self._settings.store_timeout:g} s"


class JobQueue:
    """Runs jobs in threads of its own, so that one kind of work never waits for another.

    Senders take turns in it, and none has all of its places. A job runs in its request's context.

    The timeout is for a database that hangs. So three kinds of delay don't count against it:

    - A burst of requests. The clock of a job that is still queued starts again whenever another succeeds.
    - A long write, as of a history with 50,000 items. Its clock starts again as it gets through its rows.
    - Time in which this process stood still, as it does while a tokenizer loads.

    A request that waits holds its place in admission, which requests without a store need too. So once a job
    has timed out, and until one succeeds, only one at a time gets the whole timeout.
    """

    def __init__(self, name: str, threads: int, timeout: float) -> None:
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix=f"store-{name}")
        # With a single thread, a second job stands ready so that the thread needn't wait for the event loop.
        per_sender = max(threads - 1, 2)
        self._places = FairSemaphore(per_sender + 1, per_sender)
        self._timeout = timeout
        self._last_success = 0.0
        self._is_stalled = False
        self._waiting = 0

    async def run(self, function: Callable[["Job"], Result]) -> Result:
        """Call `function` in a thread, and return its result. Raises `TimeoutError` when it gives up."""
        job = Job()

        def in_thread() -> Result:
            job.timed_from = self._clock_start(job)
            result = function(job)
            self._last_success = monotonic()
            self._is_stalled = False
            return result

        async def in_turn() -> Result:
            async with self._places.held():
                job.check()
                return await asyncio.wrap_future(
                    self._threads.submit(contextvars.copy_context().run, in_thread)
                )

        task = asyncio.create_task(in_turn())
        is_alone, own_delay = not self._waiting, 0.0
        self._waiting += 1
        try:
            while not task.done():
                seconds_left = self._deadline(job, is_alone) + own_delay - monotonic()
                if seconds_left <= 0:
                    self._is_stalled = True
                    raise TimeoutError
                seconds = min(seconds_left, _CHECK_SECONDS)
                due = monotonic() + seconds
                await asyncio.wait([task], timeout=seconds)
                own_delay += max(monotonic() - due, 0)  # The event loop woke this much too late.
            return task.result()
        finally:
            self._waiting -= 1
            if task.cancel():
                job.abandon()
            del task  # An error's traceback leads here, and the cycle would keep the request's data.

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _clock_start(self, job: "Job") -> float:
        return job.timed_from or max(job.queued_at, self._last_success)

    def _deadline(self, job: "Job", is_alone: bool) -> float:
        is_hurried = self._is_stalled and not is_alone
        return self._clock_start(job) + (
            min(self._timeout, _STALLED_SECONDS) if is_hurried else self._timeout
        )


class Job:
    """The state that a thread's work shares with the task that waits for it: its clock, and a way to stop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._interrupt: Callable[[], None] | None = None
        self._rows = 0
        self.abandoned = False
        self.queued_at = monotonic()
        # When its clock last started. None while it is in the queue.
        self.timed_from: float | None = None

    def note_rows(self, rows: int) -> None:
        """Start the clock again if many more rows have been written.

        `rows` counts from the beginning of the attempt, so an attempt that only repeats one gains no time.
        """
        if rows >= self._rows + PROGRESS_ROWS:
            self._rows = rows
            self.timed_from = monotonic()

    @contextlib.contextmanager
    def interruptible_by(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Within the block, `abandon` calls `interrupt`."""
        with self._lock:
            self.check()
            self._interrupt = interrupt
        try:
            yield
        finally:
            with self._lock:
                self._interrupt = None

    def check(self) -> None:
        """Raise `TimeoutError` if it is abandoned: what a client saw fail must not be done later."""
        if self.abandoned:
            raise TimeoutError

    def abandon(self) -> None:
        """Break off what the thread is doing, and keep it from committing."""
        with self._lock:
            self.abandoned = True
            if self._interrupt:
                with contextlib.suppress(OSError):
                    self._interrupt()


def backend_for(location: str, timeout: float) -> StoreBackend:
    """The backend that the value of `--store` names. Raises `StartupError` if it names none."""
    location = location.strip()
    if scheme := _POSTGRES.match(location):
        from app.store.database.postgres import PostgresBackend, postgres_parameters

        return PostgresBackend(postgres_parameters(location[scheme.end() :]), timeout)
    if scheme := _SQLITE.match(location):
        location = location[scheme.end() :]
    if _NO_PATH.search(location):
        raise StartupError(EXPECTED_LOCATION)
    path = Path(os.path.expanduser(location)).absolute()
    if location.endswith("/") or os.path.isdir(path):
        raise StartupError(f"--store: {path} is a folder. Name a file, such as {path / 'responses.db'}.")
    return SqliteBackend(path)
