"""The server's TLS context, made anew when its files change."""

import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from app.errors import StartupError
from app.logs import logger
from app.runtime.watched_files import WatchedFiles
from app.settings import Settings


class _ListeningContext(ssl.SSLContext):
    """The event loop keeps the context that it was given, so this one passes each connection to `current`.

    Loading new files into a context in use would leave it broken if the key didn't fit the certificate, and
    could never remove an authority.
    """

    current: ssl.SSLContext

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.current.wrap_bio(*arguments, **options)


class Tls:
    """Each front-end has one. Connections that are open keep the certificate with which they began."""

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
        try:
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password)
            if settings.ssl_ca_certs:
                context.load_verify_locations(settings.ssl_ca_certs)
            if settings.ssl_ciphers:
                context.set_ciphers(settings.ssl_ciphers)
        except OSError as error:
            raise StartupError(f"Can't use the files of the --ssl-* flags: {error}.") from None
        return context
