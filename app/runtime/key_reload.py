"""Keeps every front-end's keys up to date with the key file.

The first front-end alone reads the file, and sends the keys to the others. So all agree on each key's index.
"""

import contextlib
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from app.errors import ApiError, StartupError
from app.generation.service import Service
from app.keys import Keys, Roster
from app.keys.file import is_cut_short
from app.logs import logger
from app.runtime.watched_files import WatchedFiles


class KeyReloader:
    def __init__(self, service: Service, path: str, other_front_ends: Sequence[Connection] = ()) -> None:
        self._service = service
        self._path = path
        self._other_front_ends = other_front_ends
        self._roster = Roster(service.settings, service.keys)
        self._file: WatchedFiles | None = None
        self._last_good = b""
        self._has_warned_of_priorities = False
        if Path(path).is_file():  # A pipe, as from a shell's `<(...)`, can be read only once.
            self._file = WatchedFiles([path], self._reload, "The keys stay as they were.")
            self._last_good = Path(path).read_bytes()

    def poll(self) -> None:
        if self._file:
            self._file.poll()
        if not self._has_warned_of_priorities:
            self._check_priorities()

    def _reload(self, contents: Sequence[bytes]) -> None:
        (data,) = contents
        if is_cut_short(data, self._last_good):
            raise StartupError(
                f"{self._path} ends in the middle of a line. If it is whole, add a line break."
            )
        earlier, keys = self._service.keys, self._roster.keys_for(data)
        self._last_good = data
        if keys == earlier:
            return
        self._service.admission.rates.set_limits(keys)
        self._service.keys = keys
        for pipe in self._other_front_ends:
            with contextlib.suppress(OSError):  # That front-end has died.
                pipe.send(keys)
        logger.info("Reloaded %s: %s", self._path, _difference(earlier, keys))

    def _check_priorities(self) -> None:
        # All keys have a priority, or none has.
        if next(iter(self._service.keys.values())).priority is None:
            return
        with contextlib.suppress(ApiError):  # The engine's flags are known once it serves.
            model, _ = self._service.serving()
            if not model.checkpoint.schedules_by_priority:
                logger.warning("The keys' priorities have no effect without --scheduling-policy priority.")
                self._has_warned_of_priorities = True


def follow_keys(service: Service, first_front_end: Connection) -> None:
    """The other end of a `KeyReloader`'s pipe."""

    def run() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                service.keys = first_front_end.recv()

    threading.Thread(target=run, name="key-follower", daemon=True).start()


def _difference(earlier: Keys, keys: Keys) -> str:
    names = {
        "added": [key.name for digest, key in keys.items() if digest not in earlier],
        "revoked": [key.name for digest, key in earlier.items() if digest not in keys],
        "changed": [key.name for digest, key in keys.items() if earlier.get(digest, key) != key],
    }
    return "; ".join(f"{what} {', '.join(each)}" for what, each in names.items() if each)
