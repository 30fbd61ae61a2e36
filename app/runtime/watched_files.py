"""Notices that files have changed, however they were replaced."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from app.errors import StartupError
from app.logs import log_failure, logger

POLL_SECONDS = 1.0

# What each file holds, or why one can't be read.
_Reading = tuple[bytes, ...] | str


class WatchedFiles:
    """Calls `reload` when the files hold something new, and held the same at the poll before.

    It compares what the paths lead to. So it needs no events, and sees a write in place, a rename over the
    file and Kubernetes' swap of a folder's symlink alike. Waiting for a second equal reading passes over a
    file that is being written, and the moment between the two files of a pair.

    `reload` raises `StartupError` to refuse what it is given. That is logged once, with `kept`.
    """

    def __init__(
        self, paths: Sequence[str], reload: Callable[[Sequence[bytes]], None], kept: str | None
    ) -> None:
        """`kept` is None in a front-end that leaves the complaints to another."""
        self._paths = paths
        self._reload = reload
        self._kept = kept
        self._latest: _Reading | None = None
        # None at first, because the files may have changed since the server read them to start.
        self._handled: _Reading | None = None

    def poll(self) -> None:
        earlier, self._latest = self._latest, self.read()
        if self._latest != earlier or self._latest == self._handled:
            return
        self._handled = self._latest
        try:
            if isinstance(self._latest, str):
                raise StartupError(self._latest)
            self._reload(self._latest)
        except StartupError as error:
            if self._kept:
                logger.error("%s %s", error, self._kept)

    def read(self) -> _Reading:
        try:
            return tuple(Path(path).read_bytes() for path in self._paths)
        except OSError as error:
            return f"Can't read {error.filename}: {error.strerror}."


def poll_until(stopped: threading.Event, poll: Callable[[], None]) -> None:
    """In a thread, so that a slow mount doesn't hold up the event loop."""

    def run() -> None:
        while not stopped.wait(POLL_SECONDS):
            try:
                poll()
            except Exception as error:
                log_failure("reloading a file", error)

    threading.Thread(target=run, name="file-watcher", daemon=True).start()
