"""Runs queries in transactions, off the event loop. Whatever goes wrong becomes a prompt `ApiError`."""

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
from typing import Any, Concatenate, ParamSpec, TypeVar
from urllib.parse import unquote

from prometheus_client import Counter
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from app import work
from app.errors import ApiError, StartupError, unavailable
from app.logs import logger
from app.settings import Settings
from app.store.database.sql_backend import Access, ErrorKind, StoreBackend
from app.store.database.sqlite import SqliteBackend
from app.store.database.transaction import PROGRESS_ROWS, Transaction
from app.store.database.versions import migrate
from app.store.quotas import WITHOUT_STORE, StoreFull, StoreLimits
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


_EXPECTED = "--store takes the path of an SQLite file, or postgresql://USER:PASSWORD@HOST:PORT/DATABASE."
# SQLAlchemy's URLs may name a driver after the plus.
_POSTGRES = re.compile(r"postgres(ql)?(\+\w+)?://", re.IGNORECASE)
_SQLITE = re.compile(r"sqlite3?(\+\w+)?:///?", re.IGNORECASE)
_NO_PATH = re.compile(
    r"://|^postgres(ql)?:|(^|\s)(host|dbname|password)=|^(|:memory:|on|off|true|false)$", re.IGNORECASE
)
_QUERY = re.compile(r"\?\w+=")


def backend_for(location: str, timeout: float) -> StoreBackend:
    location = location.strip()
    if scheme := _POSTGRES.match(location):
        from app.store.database.postgres import PostgresBackend

        return PostgresBackend(postgres_parameters(location[scheme.end() :]), timeout)
    if scheme := _SQLITE.match(location):
        location = location[scheme.end() :]
    if _NO_PATH.search(location):
        raise StartupError(_EXPECTED)
    path = Path(os.path.expanduser(location)).absolute()
    if location.endswith("/") or os.path.isdir(path):
        raise StartupError(f"--store: {path} is a folder. Name a file, such as {path / 'responses.db'}.")
    return SqliteBackend(path)


def postgres_parameters(url: str) -> dict[str, Any]:
    """libpq's parameters, from a URL without its scheme.

    People paste passwords without escaping them. libpq would take the part after an `@` or a `/` for the
    host or the database, and quote it in its errors. So the user and the password are taken out first.
    """
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    query = _QUERY.search(url)
    query_start = query.start() if query else len(url)
    credentials, _, address = url[:query_start].rpartition("@")
    user, _, password = credentials.partition(":")
    try:
        parameters = conninfo_to_dict(f"postgresql://{address}{url[query_start:].replace('@', '%40')}")
    except (ProgrammingError, UnicodeError):
        raise StartupError(
            "--store: the URL is malformed, or has a parameter that libpq doesn't know. "
            "Percent-encode any special characters."
        ) from None
    if not re.fullmatch(r"[\d,]*", str(parameters.get("port", ""))):
        raise StartupError(f"--store: the URL's port is no number. {_EXPECTED}")
    given = {"user": unquote(user), "password": unquote(password)}
    return {name: value for name, value in given.items() if value} | parameters


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Query = Callable[Concatenate[Transaction, Arguments], Result]

_READERS = 4
_RETRY_PAUSE_SECONDS = 0.002
_ERASE_PAUSE_SECONDS = 0.02

_EVICTIONS = Counter("prefrontal_store_evictions", "Entries removed early, to keep the size limit.")
_FAILURES = Counter("prefrontal_store_failures", "Transactions of the store that failed.", ["reason"])
# Prometheus sees no increase in a series that begins at its first failure.
for _reason in ("store_full", "store_unavailable"):
    _FAILURES.labels(_reason)


class Database:
    def __init__(self, settings: Settings, limits: StoreLimits) -> None:
        """Raises `StartupError` for a store that can't work. One that is only out of reach is used later."""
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
        self._has_remains = True
        self._migrate_at_start()

    async def read(
        self, query: Query[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """It stops if its request is cancelled. `query` reserves memory for a text before it loads it."""
        return await self._run(self._reads, "read", lambda tx: query(tx, *args, **kwargs))

    async def write(
        self, query: Query[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Returns once it is committed. `query` may run several times, and all but the last are undone."""
        work.commit()
        return await self._run(self._writes, "write", lambda tx: query(tx, *args, **kwargs))

    async def write_ahead_of_others(self, query: Callable[[Transaction], Result]) -> Result:
        """For leases, which must not run out in a queue."""
        return await self._run(self._renewals, "write", query)

    async def erase(self, seconds: float = 0) -> None:
        """Take deleted text out of the files. A reader may be in the way, so it tries for that long."""
        deadline = time.monotonic() + seconds
        while self._backend.can_erase and self._has_remains:
            with contextlib.suppress(DBAPIError, TimeoutError):
                await self._writes.run(self._erase)
            if not self._has_remains or time.monotonic() >= deadline:
                return
            await asyncio.sleep(_ERASE_PAUSE_SECONDS)

    def close(self) -> None:
        for lane in (self._reads, self._writes, self._renewals):
            lane.close()
        self._backend.engine.dispose()

    def _erase(self, job: Job) -> None:
        if self._has_remains and self._is_migrated:
            with self._backend.writing(), self._backend.engine.connect() as connection:
                self._has_remains = not self._backend.erase(connection)

    def _migrate_at_start(self) -> None:
        """The timeout ends the attempts. It doesn't break off a migration, which may take long."""
        job, name = Job(), self._backend.name
        timer = threading.Timer(self._settings.store_timeout, setattr, (job, "abandoned", True))
        timer.start()
        try:
            self._attempt_until_done(job, "read", lambda tx: None)
        except DBAPIError as error:
            if self._trouble(error) is ErrorKind.MISCONFIGURED:
                raise StartupError(f"--store: can't use {name}: {self._cause(error)}.") from None
            self._note_failure("read", error)
        except TimeoutError as error:
            self._note_failure("read", error)
        else:
            logger.info("Responses are stored in %s", name)
        finally:
            timer.cancel()

    async def _run(self, lane: JobQueue, access: Access, query: Callable[[Transaction], Result]) -> Result:
        try:
            result = await lane.run(partial(self._attempt_until_done, access=access, query=query))
        except (DBAPIError, TimeoutError, StartupError) as error:
            raise self._note_failure(access, error) from None
        except StoreFull as error:
            _FAILURES.labels(error.reason).inc()
            raise
        if access in self._failing:
            self._failing.remove(access)
            logger.info("The store can be %s again", "read" if access == "read" else "written")
        return result

    def _attempt_until_done(self, job: Job, access: Access, query: Callable[[Transaction], Result]) -> Result:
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
                trouble = self._trouble(error)
                # A pooled connection may have died while it was idle. A commit that breaks may have counted.
                is_stale = error.connection_invalidated and not committing
                if trouble is ErrorKind.READ_ONLY and not has_reconnected:
                    self._backend.forget_connections()
                    has_reconnected = True
                elif not is_stale and trouble is not ErrorKind.CONFLICT:
                    raise
                time.sleep(_RETRY_PAUSE_SECONDS)
            else:
                _EVICTIONS.inc(transaction.evictions)
                return result

    def _migrate(self, job: Job) -> None:
        if not self._is_migrated:
            with self._connection(job) as connection:
                migrate(connection, self._backend)
            self._is_migrated = True

    @contextlib.contextmanager
    def _connection(self, job: Job) -> Iterator[Connection]:
        with (
            self._backend.engine.connect() as connection,
            self._backend.interrupter(connection) as interrupt,
            job.interruptible_by(interrupt),
        ):
            yield connection

    @contextlib.contextmanager
    def _transaction(self, job: Job, access: Access) -> Iterator[Transaction]:
        """It is undone unless the block commits it."""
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
                    self._has_remains = True

    def _note_failure(self, access: Access, error: Exception) -> ApiError:
        """Returns what the client is told. The driver's words, which name the server, go only to the log."""
        self._is_migrated = False
        self._backend.forget_connections()
        if access not in self._failing:
            self._failing.add(access)
            logger.warning("Can't %s the store, %s: %s", access, self._backend.name, self._cause(error))
        if self._trouble(error) is ErrorKind.FULL:
            failure: ApiError = StoreFull("its database has no space left")
        else:
            state = "is locked or not answering" if isinstance(error, TimeoutError) else "is unavailable"
            failure = unavailable(f"The store {state}. Try again. {WITHOUT_STORE}", "store_unavailable")
        _FAILURES.labels(failure.reason).inc()
        return failure

    def _trouble(self, error: Exception) -> ErrorKind:
        if isinstance(error, DBAPIError) and error.orig:
            return self._backend.classify(error.orig)
        return ErrorKind.AWAY

    def _cause(self, error: Exception) -> str:
        if isinstance(error, DBAPIError) and error.orig:
            return self._backend.describe(error.orig)
        return str(error) or f"it was locked or silent for {self._settings.store_timeout:g} s"
