"""Runs queries in transactions, off the event loop. Whatever goes wrong becomes a prompt `ApiError`."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from app import work
from app.errors import ApiError, StartupError, unavailable
from app.logs import logger
from app.settings import Settings
from app.store.database.backend import Access, ErrorKind
from app.store.database.lane import Job, JobQueue
from app.store.database.location import backend_for
from app.store.database.transaction import Transaction
from app.store.database.versions import migrate
from app.store.limits import WITHOUT_STORE, StoreFull, StoreLimits
from app.store.metrics import STORE_EVICTIONS, STORE_FAILURES

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Query = Callable[Concatenate[Transaction, Arguments], Result]

_READERS = 4
_RETRY_PAUSE_SECONDS = 0.002
_ERASE_PAUSE_SECONDS = 0.02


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
            STORE_FAILURES.labels(error.reason).inc()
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
                STORE_EVICTIONS.inc(transaction.evictions)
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
        STORE_FAILURES.labels(failure.reason).inc()
        return failure

    def _trouble(self, error: Exception) -> ErrorKind:
        if isinstance(error, DBAPIError) and error.orig:
            return self._backend.classify(error.orig)
        return ErrorKind.AWAY

    def _cause(self, error: Exception) -> str:
        if isinstance(error, DBAPIError) and error.orig:
            return self._backend.describe(error.orig)
        return str(error) or f"it was locked or silent for {self._settings.store_timeout:g} s"
