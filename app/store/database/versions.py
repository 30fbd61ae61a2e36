"""Brings a database to the newest format, or refuses it."""

import threading
from functools import cache
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, column, inspect, select, table

from app.errors import StartupError
from app.store import migrations
from app.store.database.sql_backend import StoreBackend
from app.store.tables import PREFIX, VERSION_TABLE

_SCRIPTS = Path(migrations.__file__).parent
_VERSION = select(table(VERSION_TABLE, column("version_num")))
# Alembic keeps the running migration in global variables.
_alembic_lock = threading.Lock()


def migrate(connection: Connection, backend: StoreBackend) -> None:
    """Raises `StartupError` for a database that isn't ours to use, and leaves that as it was."""
    with connection.begin():
        backend.begin(connection, "read")
        version = _accepted_version(connection, backend)
    with connection.begin():
        backend.adopt(connection)
    if version == known_versions()[0]:
        return
    with _alembic_lock, backend.writing(), connection.begin():
        backend.begin(connection, "migrate")
        # Another process may have had the lock first.
        _accepted_version(connection, backend)
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(_SCRIPTS).replace("%", "%%"))
        command.upgrade(config, "head")


def check_version(connection: Connection, backend: StoreBackend) -> str | None:
    """Raises `StartupError` if a newer release has migrated the database. Returns its version."""
    version = connection.scalar(_VERSION)
    if version is not None and version not in known_versions():
        raise StartupError(
            f"--store: {backend.name} has format {version}, from a newer release of Prefrontal. "
            f"This one reads formats up to {known_versions()[0]}. Upgrade it, or name another store."
        )
    return version


@cache
def known_versions() -> list[str]:
    """The newest first."""
    return [script.revision for script in ScriptDirectory(_SCRIPTS).walk_revisions()]


def _accepted_version(connection: Connection, backend: StoreBackend) -> str | None:
    """None for a database in which the store has yet to be made."""
    names = inspect(connection).get_table_names()
    if VERSION_TABLE in names and (version := check_version(connection, backend)):
        return version
    if any(name.startswith(PREFIX) or not backend.is_shared for name in names):
        raise StartupError(f"--store: {backend.name} holds another program's tables. Name a new database.")
    return None
