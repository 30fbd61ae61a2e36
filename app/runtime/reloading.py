"""Reloads the API keys and the TLS certificates when their files change.

The first front-end alone reads the key file, and sends the keys to the others, so that all agree on each
key's index. Each front-end reads the certificates itself.
"""

import contextlib
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from app.errors import ApiError, StartupError
from app.generation.service import Service
from app.keys import KeyRegistry, Keys, is_half_written
from app.logs import log_failure, logger
from app.settings import Settings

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
        """`kept` says what stays in use after a refusal. It is None if another front-end logs that."""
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
    """Call `poll` each second, in a thread, so that a slow mount doesn't hold up the event loop."""

    def run() -> None:
        while not stopped.wait(POLL_SECONDS):
            try:
                poll()
            except Exception as error:
                log_failure("reloading a file", error)

    threading.Thread(target=run, name="file-watcher", daemon=True).start()


class KeyReloader:
    """Reloads the key file in the first front-end, and sends new keys to the others."""

    def __init__(self, service: Service, path: str, other_front_ends: Sequence[Connection] = ()) -> None:
        self._service = service
        self._path = path
        self._other_front_ends = other_front_ends
        self._registry = KeyRegistry(service.settings, service.keys)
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
        if is_half_written(data, self._last_good):
            raise StartupError(
                f"{self._path} ends in the middle of a line. If it is whole, add a line break."
            )
        earlier, keys = self._service.keys, self._registry.keys_for(data)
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
        """Warn once if keys have priorities that the engine's scheduler ignores."""
        # All keys have a priority, or none has.
        if next(iter(self._service.keys.values())).priority is None:
            return
        with contextlib.suppress(ApiError):  # The engine's flags are known once it serves.
            model, _ = self._service.serving()
            if not model.checkpoint.schedules_by_priority:
                logger.warning("The keys' priorities have no effect without --scheduling-policy priority.")
                self._has_warned_of_priorities = True


def follow_keys(service: Service, first_front_end: Connection) -> None:
    """Take over, in a thread, the keys that the first front-end's `KeyReloader` sends."""

    def run() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                service.keys = first_front_end.recv()

    threading.Thread(target=run, name="key-follower", daemon=True).start()


def _difference(earlier: Keys, keys: Keys) -> str:
    """The names of the keys that were added, revoked or changed, for the log."""
    names = {
        "added": [key.name for digest, key in keys.items() if digest not in earlier],
        "revoked": [key.name for digest, key in earlier.items() if digest not in keys],
        "changed": [key.name for digest, key in keys.items() if earlier.get(digest, key) != key],
    }
    return "; ".join(f"{what} {', '.join(each)}" for what, each in names.items() if each)


class _ListeningContext(ssl.SSLContext):
    """A TLS context that passes each new connection to `current`, which can be replaced.

    The event loop keeps the context that it was given. Loading new files into that would leave it broken if
    the key didn't fit the certificate, and could never remove an authority.
    """

    current: ssl.SSLContext

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.current.wrap_bio(*arguments, **options)


class Tls:
    """A front-end's TLS context, renewed when its files change. Open connections keep their certificate."""

    def __init__(self, settings: Settings, reports: bool) -> None:
        self._settings = settings
        self._reports = reports
        paths = [
            path for path in (settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ca_certs) if path
        ]
        self._files: WatchedFiles | None = None
        # A pipe can be read only once.
        if settings.enable_ssl_refresh and all(Path(path).is_file() for path in paths):
            kept = "The certificates stay as they were." if reports else None
            self._files = WatchedFiles(paths, self._reload, kept)
            self._loaded = self._files.read()
        self.context = _ListeningContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.current = self._new_context(password=None)

    def poll(self) -> None:
        if self._files:
            self._files.poll()

    def _reload(self, contents: Sequence[bytes]) -> None:
        if contents == self._loaded:
            return
        # With no password at all, OpenSSL would ask the terminal for that of an encrypted key.
        self.context.current = self._new_context(password="")
        self._loaded = tuple(contents)
        if self._reports:
            logger.info("Reloaded the TLS certificates")

    def _new_context(self, password: str | None) -> ssl.SSLContext:
        settings = self._settings
        if not settings.ssl_certfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile.")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
        key = f" with --ssl-keyfile {settings.ssl_keyfile}" if settings.ssl_keyfile else ""
        with _using(f"--ssl-certfile {settings.ssl_certfile}{key}"):
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password)
        if settings.ssl_ca_certs:
            with _using(f"--ssl-ca-certs {settings.ssl_ca_certs}"):
                context.load_verify_locations(settings.ssl_ca_certs)
        if settings.ssl_ciphers:
            with _using("--ssl-ciphers"):
                context.set_ciphers(settings.ssl_ciphers)
        return context


@contextlib.contextmanager
def _using(flag: str) -> Iterator[None]:
    """Name the flag in OpenSSL's errors, which name no file."""
    try:
        yield
    except OSError as error:
        raise StartupError(f"Can't use {flag}: {error}.") from None
