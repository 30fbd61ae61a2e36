"""What differs between SQLite and PostgreSQL."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Any, Literal

from sqlalchemy import Connection, Engine, Table

Access = Literal["read", "write", "migrate"]


class ErrorKind(Enum):
    """What a driver's error means."""

    # Another transaction was in the way, and a new attempt may work.
    CONFLICT = auto()
    FULL = auto()
    # The session can't write, though a new one may.
    READ_ONLY = auto()
    # The database can't be reached now.
    AWAY = auto()
    # The operator has to change something: a password, a permission, the file.
    MISCONFIGURED = auto()


class StoreBackend(ABC):
    # For the log. It holds no password.
    name: str
    engine: Engine
    # How many transactions can write at once.
    writers: int
    # Whether other programs may keep their tables beside ours.
    is_shared: bool
    # Whether `erase` does anything.
    can_erase = False

    @abstractmethod
    def begin(self, connection: Connection, access: Access) -> float:
        """Follows `Connection.begin`, which sends nothing to the database. Returns the database's time.

        A reader sees one moment throughout. A migration is the only one that runs.
        """

    @abstractmethod
    def adopt(self, connection: Connection) -> None:
        """Make the database fit for use, once it is known to be ours. No transaction is open."""

    @abstractmethod
    def lock_removals(self, connection: Connection) -> None:
        """Keep other transactions from removing anything until this one ends."""

    @abstractmethod
    def lock_growth(self, connection: Connection) -> None:
        """Wait for the others that have checked the store's limits, and make later ones wait for this one."""

    def writing(self) -> AbstractContextManager[None]:
        """Stands around all that writes, up to the end of its commit. It may fail as a conflict."""
        return nullcontext()

    def erase(self, connection: Connection) -> bool:
        """Take deleted text out of the files. Returns whether it could. No transaction is open."""
        return True

    @abstractmethod
    def forget_connections(self) -> None:
        """After a failure, drop idle connections that may have the same fault."""

    @staticmethod
    @abstractmethod
    def insert_unless_present(table: Table) -> Any:
        """An INSERT that skips the rows whose key is taken."""

    @abstractmethod
    def interrupter(self, connection: Connection) -> AbstractContextManager[Callable[[], None]]:
        """Gives a function with which another thread can break off what the connection is doing."""

    @abstractmethod
    def classify(self, error: BaseException) -> ErrorKind: ...

    def describe(self, error: BaseException) -> str:
        """A driver's error, for the log. Lines after the first may quote a row."""
        return " ".join(str(error).partition("\n")[0].split()).rstrip(".")
