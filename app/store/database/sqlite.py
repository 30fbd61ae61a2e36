"""A store in one file, for the front-ends of one machine."""

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, QueuePool, Table, create_engine, text
from sqlalchemy.dialects.sqlite import insert

from app.errors import StartupError
from app.store.database.backend import Access, StoreBackend, Trouble
from app.store.database.prepared import Prepared

# SQLite's own wait for a lock tries ever more rarely, so a busy front-end could shut out the others. A short
# wait, begun again as after any conflict, gives each its turn.
_BUSY_SECONDS = 0.02
_BEGIN_READING = Prepared(text("BEGIN"))
_BEGIN_WRITING = Prepared(text("BEGIN IMMEDIATE"))
_TROUBLES = {
    sqlite3.SQLITE_BUSY: Trouble.CONFLICT,
    sqlite3.SQLITE_LOCKED: Trouble.CONFLICT,
    sqlite3.SQLITE_FULL: Trouble.FULL,
    sqlite3.SQLITE_IOERR: Trouble.AWAY,
    sqlite3.SQLITE_INTERRUPT: Trouble.AWAY,
}


class SqliteBackend(StoreBackend):
    writers = 1
    is_shared = False

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        _create_private(path)
        self.engine = create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=QueuePool,
            pool_size=0,
            hide_parameters=True,
            paramstyle="named",  # `Prepared` gives its values by name.
        )

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.name, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA foreign_keys = ON")
        # With a write-ahead log, a commit then outlasts the process without waiting for the disk.
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute(f"PRAGMA journal_size_limit = {2**22}")
        return connection

    def begin(self, connection: Connection, access: Access) -> None:
        statement = _BEGIN_READING if access == "read" else _BEGIN_WRITING
        statement.run(connection, {})

    def adopt(self, connection: Connection) -> None:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")

    def lock_removals(self, connection: Connection) -> None:
        """There is only one writer."""

    @staticmethod
    def insert_unless_present(table: Table) -> Any:
        return insert(table).on_conflict_do_nothing()

    @contextlib.contextmanager
    def interrupter(self, connection: Connection) -> Iterator[Callable[[], None]]:
        driver: Any = connection.connection.driver_connection
        yield driver.interrupt

    def classify(self, error: BaseException) -> Trouble:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return _TROUBLES.get(primary_code, Trouble.MISCONFIGURED)


def _create_private(path: Path) -> None:
    """The file will hold prompts, so only its user may read it. SQLite gives its side files the same mode."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"--store: can't make the folder {path.parent}: {error.strerror}.") from None
    try:
        path.touch(0o600, exist_ok=False)
    except FileExistsError:
        pass
    except OSError as error:
        raise StartupError(f"--store: can't make {path}: {error.strerror}.") from None
    if not os.access(path, os.R_OK | os.W_OK):
        raise StartupError(f"--store: this user may not read and write {path}.")
