"""Statements that run for every stored response, compiled once and handed straight to the driver."""

from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from sqlalchemy import BindParameter, ClauseElement, Connection, bindparam
from sqlalchemy.exc import DBAPIError


class Prepared:
    """SQLAlchemy writes the SQL for each database, but has no part in running it.

    Its work around a statement takes longer than SQLite's on the statement itself. Leaving it out saves
    37% of the CPU time of an agent's stored turn.

    So nothing is converted. Each value is a `bindparam` for one plain value, and a row has what the
    driver gives, such as 1 for true on SQLite. Nothing is prepared in the database's session.
    """

    def __init__(self, statement: ClauseElement) -> None:
        self.statement = statement
        # By the name of a dialect: the SQL, and the values that are part of the statement.
        self._compiled: dict[str, tuple[str, dict[str, Any]]] = {}

    def run(self, connection: Connection, values: Mapping[str, Any]) -> list[Any]:
        """Runs in the connection's open transaction, and fails as `Connection.execute` would.

        Rows are named tuples.
        """
        dialect = connection.dialect
        if dialect.name not in self._compiled:
            compiled = self.statement.compile(dialect=dialect)
            constants = {name: value for name, value in (compiled.params or {}).items() if value is not None}
            self._compiled[dialect.name] = str(compiled), constants
        sql, constants = self._compiled[dialect.name]
        return run_on_driver(connection, sql, {**constants, **values})


def run_on_driver(connection: Connection, sql: str, *values: Mapping[str, Any]) -> list[Any]:
    """Returns the rows of the last statement. Without values, PostgreSQL takes several in one round trip."""
    dialect = connection.dialect
    driver: Any = connection.connection.driver_connection
    try:
        cursor = driver.execute(sql, *values)
        while not values and hasattr(cursor, "nextset") and cursor.nextset():
            pass
        if not (columns := cursor.description):
            return []
        row_type = _row_type(*[column[0] for column in columns])
        return list(map(row_type._make, cursor.fetchall()))
    except dialect.loaded_dbapi.Error as error:
        is_lost = dialect.is_disconnect(error, driver, None)
        if is_lost:
            connection.invalidate(error)
        raise DBAPIError(sql, None, error, connection_invalidated=is_lost) from None


class InList:
    """The list after an IN of a `Prepared` statement, whose length is fixed. Spare places are NULL."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._names = [f"slot_{at}" for at in range(length)]
        self.parameters: list[BindParameter[Any]] = [bindparam(name) for name in self._names]

    def filled_with(self, values: Sequence[Any]) -> dict[str, Any]:
        spare = [None] * (self.length - len(values))
        return dict(zip(self._names, [*values, *spare], strict=True))


@cache
def _row_type(*names: str) -> Any:
    return namedtuple("Row", names, rename=True)
