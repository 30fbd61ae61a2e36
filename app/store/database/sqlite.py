"""A store in one file, for the front-ends of one machine."""

import contextlib
import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from sqlalchemy import Connection, QueuePool, Table, create_engine, text
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.exc import DBAPIError

from app.errors import StartupError
from app.logs import logger
from app.store.database.sql_backend import Access, ErrorKind, Prepared, StoreBackend

# SQLite's own wait for a lock tries ever more rarely, so a busy front-end could shut out the others. A short
# wait, begun again as after any conflict, gives each its turn.
_BUSY_SECONDS = 0.02
_LOCK_POLL_SECONDS = 0.0005
# The first version with RETURNING.
_OLDEST_VERSION = (3, 35)
# A write-ahead log needs memory that all who open the file share, and locks that work.
_NETWORK_FILE_SYSTEMS = frozenset(
    """nfs nfs4 cifs smb3 smbfs afpfs webdav davfs afs ceph ceph-fuse glusterfs lustre gpfs beegfs wekafs
    gfs2 ocfs2 sshfs s3fs gcsfuse blobfuse blobfuse2 mountpoint-s3 rclone juicefs""".split()  # noqa: SIM905
)
_BEGIN_READING = Prepared(text("BEGIN"))
_BEGIN_WRITING = Prepared(text("BEGIN IMMEDIATE"))
_ERROR_KINDS = {
    sqlite3.SQLITE_BUSY: ErrorKind.CONFLICT,
    sqlite3.SQLITE_LOCKED: ErrorKind.CONFLICT,
    sqlite3.SQLITE_FULL: ErrorKind.FULL,
    sqlite3.SQLITE_IOERR: ErrorKind.UNREACHABLE,
    sqlite3.SQLITE_INTERRUPT: ErrorKind.UNREACHABLE,
}


class SqliteBackend(StoreBackend):
    """SQLite with a write-ahead log. Any number may read, and one at a time writes."""

    writers = 1
    is_shared = False
    can_erase = True

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        _check_library()
        _check_file_system(path)
        _create_private(path)
        # Beside SQLite's own side files, which follow a link too.
        self._lock_path = f"{path.resolve()}-lock"
        self._thread_lock = threading.Lock()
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
        # A commit waits for the disk. macOS needs the second for that.
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute(f"PRAGMA journal_size_limit = {2**22}")
        return connection

    def begin(self, connection: Connection, access: Access) -> float:
        statement = _BEGIN_READING if access == "read" else _BEGIN_WRITING
        statement.run(connection, {})
        return time.time()  # All who open the file are on this machine.

    def adopt(self, connection: Connection) -> None:
        if connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal":
            return
        with self.writing():
            mode = connection.exec_driver_sql("PRAGMA journal_mode = WAL").scalar()
        if mode != "wal":
            raise StartupError(
                f"--store: SQLite can't keep a write-ahead log for {self.name}, and uses the mode {mode}. "
                "Name a file on a local disk, or use PostgreSQL."
            )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Let one connection at a time write or checkpoint, among all our threads and processes.

        SQLite's own lock ends before the checkpoint that follows a commit. Up to version 3.51.2, a checkpoint
        that runs while another connection resets the log can corrupt the file (its "WAL-reset bug").
        """
        with contextlib.ExitStack() as stack:
            if not self._thread_lock.acquire(timeout=_BUSY_SECONDS):
                raise _failure(sqlite3.SQLITE_BUSY, "database is locked")
            stack.callback(self._thread_lock.release)
            try:
                descriptor = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o600)
                stack.callback(os.close, descriptor)
                _lock(descriptor)
            except OSError as error:
                raise _failure(sqlite3.SQLITE_CANTOPEN, f"{self._lock_path}: {error.strerror}") from None
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may have a copy.
            yield

    def erase(self, connection: Connection) -> bool:
        """Write the log into the file, and empty it. Only the newest pages have zeros for deleted text."""
        return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one().busy

    def lock_removals(self, connection: Connection) -> None:
        """Do nothing, since there is only one writer."""

    def lock_growth(self, connection: Connection) -> None:
        """Do nothing, since there is only one writer."""

    def forget_connections(self) -> None:
        """Do nothing, since a new connection would open the same file."""

    @staticmethod
    def insert_unless_present(table: Table) -> Any:
        return insert(table).on_conflict_do_nothing()

    @contextlib.contextmanager
    def interrupter(self, connection: Connection) -> Iterator[Callable[[], None]]:
        driver: Any = connection.connection.driver_connection
        yield driver.interrupt

    def classify(self, error: BaseException) -> ErrorKind:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return _ERROR_KINDS.get(primary_code, ErrorKind.MISCONFIGURED)


def _lock(descriptor: int) -> None:
    """Lock the file, or fail as SQLite does when busy. It polls, since `flock` has no timeout."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_LOCK_POLL_SECONDS)
    raise _failure(sqlite3.SQLITE_BUSY, "database is locked")


def _failure(code: int, message: str) -> DBAPIError:
    error = sqlite3.OperationalError(message)
    error.sqlite_errorcode = code
    return DBAPIError(None, None, error)


def _check_library() -> None:
    if sqlite3.sqlite_version_info < _OLDEST_VERSION:
        raise StartupError(
            f"--store: this Python has SQLite {sqlite3.sqlite_version}, and the store needs 3.35 or later. "
            "Use a Python that brings its own, as uv's do, or use PostgreSQL."
        )


def _check_file_system(path: Path) -> None:
    """Refuse a network file system, and warn of one in memory."""
    real = path.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)]
    # Of two mounts in one place, the later one is seen.
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    kind = mount.fstype.removeprefix("fuse.") if mount else ""
    if kind in _NETWORK_FILE_SYSTEMS:
        raise StartupError(
            f"--store: {path} is on a network file system ({kind}), where SQLite can lose or corrupt data. "
            "Name a file on a local disk or a block volume, or use PostgreSQL."
        )
    if kind in ("tmpfs", "ramfs"):
        logger.warning("--store: %s is in memory (%s), so it goes when the machine stops", path, kind)


def _create_private(path: Path) -> None:
    """Make the file if it is missing, for this user alone. SQLite gives its side files the same mode."""
    new = [each for each in (path, *path.parents) if not os.path.exists(each)]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"--store: can't make the folder {path.parent}: {error.strerror}.") from None
    try:
        path.touch(0o600, exist_ok=False)
        for each in new:
            _sync_folder(each.parent)
    except FileExistsError:
        pass
    except OSError as error:
        raise StartupError(f"--store: can't make {path}: {error.strerror}.") from None
    if not os.access(path, os.R_OK | os.W_OK):
        raise StartupError(f"--store: this user may not read and write {path}.")


def _sync_folder(folder: Path) -> None:
    """Make a new entry in the folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
