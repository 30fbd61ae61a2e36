"""Reads the value of `--store`. It may hold a password, so a message quotes it only if it is a path."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from app.errors import StartupError
from app.store.database.backend import StoreBackend
from app.store.database.sqlite import SqliteBackend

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
