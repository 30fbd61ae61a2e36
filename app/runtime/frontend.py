"""One front-end process: uvicorn on the shared port, until it is told to drain."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import cast

import uvicorn
import uvloop

from app.api.connection import Connection as ClientConnection
from app.api.connection import connection_class
from app.errors import StartupError, unavailable
from app.generation.admission import Admission, Ledger
from app.generation.service import Service
from app.keys import Key
from app.logs import configure_logs, log_failure, logger
from app.metrics import LOOP_LAG
from app.runtime.link import Link
from app.server import create_app
from app.settings import Settings

_TICK_SECONDS = 0.25
# Longer than the idle timeout of common load balancers, which would otherwise reuse a closing connection.
_KEEP_ALIVE_SECONDS = 75
_FLUSH_SECONDS = 3


@dataclass(frozen=True)
class Shared:
    """What all front-ends have in common."""

    settings: Settings
    keys: list[Key]
    listener: socket.socket
    url: str
    ledger: Ledger


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would close the port on SIGTERM, and probes must be answered during the drain.


class FrontEnd:
    def __init__(self, shared: Shared, index: int, supervisor: Connection) -> None:
        settings = shared.settings
        self._shared = shared
        self._index = index
        self._supervisor = supervisor
        self._service = Service(settings, shared.keys, Admission(settings, shared.ledger, index))
        self._server = _Server(_configure(self._service))
        self._deadline: float | None = None

    def run(self) -> None:
        # A thread that renders a long prompt must not keep the event loop from the GIL for long.
        sys.setswitchinterval(0.001)
        uvloop.run(self._serve())

    def stop(self) -> None:
        """Stop now, failing what is in flight. Safe from any thread."""
        self._deadline = 0.0

    def _drain(self, number: int) -> None:
        if self._deadline is None:
            seconds = self._shared.settings.shutdown_timeout
            self._deadline = time.monotonic() + seconds
            self._service.admission.begin_drain()
            logger.info("Stopping: replies in flight have %g s to finish", seconds)
        elif number == signal.SIGINT:
            self.stop()

    async def _serve(self) -> None:
        if self._index == 0:
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self._drain, number)
        serving = asyncio.create_task(self._server.serve([self._shared.listener]))
        Link(self._service, self._supervisor, self._index, self._shared.url, self.stop).start()
        while not (serving.done() or self._is_drained()):
            due = time.monotonic() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            LOOP_LAG.observe(max(time.monotonic() - due, 0))
            self._tick_connections()
        self._service.detach(unavailable("The server is shutting down. Try again.", "shutting_down", 1))
        # Replies that are written but not yet read get what is left of the time.
        left = int((self._deadline or 0) - time.monotonic())
        self._server.config.timeout_graceful_shutdown = max(left, _FLUSH_SECONDS)
        self._server.should_exit = True
        await serving

    def _tick_connections(self) -> None:
        for connection in list(self._server.server_state.connections):
            try:
                cast(ClientConnection, connection).tick(_TICK_SECONDS)
            except Exception as error:
                log_failure("watching a connection", error)

    def _is_drained(self) -> bool:
        if self._deadline is None:
            return False
        return time.monotonic() >= self._deadline or not self._service.admission.sequences


def run_worker(shared: Shared, index: int, supervisor: Connection) -> None:
    """A further front-end. It sees the drain in the ledger, and stops when its link is closed."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    configure_logs(shared.settings.log_tracebacks)
    FrontEnd(shared, index, supervisor).run()
    os._exit(0)


def _configure(service: Service) -> uvicorn.Config:
    settings = service.settings
    config = uvicorn.Config(
        create_app(service),
        http=connection_class(settings),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        root_path=settings.root_path,
        backlog=socket.SOMAXCONN,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_ca_certs=settings.ssl_ca_certs,
        ssl_cert_reqs=settings.ssl_cert_reqs,
        ssl_ciphers=settings.ssl_ciphers,
    )
    try:
        config.load()
    except OSError as error:
        raise StartupError(f"Can't use the files of the --ssl-* flags: {error}.") from None
    return config
