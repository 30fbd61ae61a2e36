"""One front-end process: it serves the shared port until it has been told to stop, and has drained."""

import asyncio
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import uvloop

from app.engine.mode import EngineMode
from app.errors import engine_lost, shutting_down
from app.generation.admission import Admission, Ledger
from app.generation.service import Service
from app.keys import Keys
from app.logs import configure_logs, logger
from app.lora.registry import Registry
from app.runtime.http_server import TICK_SECONDS, HttpServer
from app.runtime.supervisor_client import SupervisorClient
from app.settings import Settings

# The least time that clients get to read replies that have been written.
_FLUSH_SECONDS = 3


@dataclass(frozen=True)
class Shared:
    """What all front-ends have in common."""

    settings: Settings
    # Those at the start.
    keys: Keys
    listener: socket.socket
    url: str
    ledger: Ledger
    mode: EngineMode
    adapters_folder: Path


class FrontEnd:
    def __init__(
        self, shared: Shared, index: int, supervisor: Connection, key_pipes: Sequence[Connection]
    ) -> None:
        """`key_pipes` are this front-end's ends of the pipes that carry new keys."""
        settings = shared.settings
        self._shared = shared
        self._index = index
        self._supervisor = supervisor
        admission = Admission(settings, shared.ledger, index)
        self._service = Service(
            settings, shared.keys, admission, shared.mode, Registry(shared.adapters_folder)
        )
        self._http = HttpServer(self._service, key_pipes)
        # When replies in flight must have finished. None until the server is told to stop.
        self._deadline: float | None = None

    def run(self) -> None:
        # A thread that renders a long prompt must not keep the event loop from the GIL for long.
        sys.setswitchinterval(0.001)
        uvloop.run(self._serve())

    def stop(self) -> None:
        """Stop now, failing what is in flight. Safe from any thread."""
        self._deadline = 0.0

    def _on_signal(self, number: int) -> None:
        """The first signal begins the drain. Ctrl-C during the drain ends it."""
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
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        serving = asyncio.create_task(self._http.serve(self._shared.listener))
        SupervisorClient(self._service, self._supervisor, self._index, self._shared.url, self.stop).start()
        while not serving.done() and not self._is_drained():
            await asyncio.sleep(TICK_SECONDS)
        # Without a drain, the supervisor has given up on the engine that replies may be waiting for.
        is_waiting = not self._service.admission.all_attached and not self._service.admission.draining
        self._service.detach(engine_lost() if is_waiting else shutting_down())
        seconds_left = int((self._deadline or 0) - time.monotonic())
        self._http.stop(max(seconds_left, _FLUSH_SECONDS))
        await serving

    def _is_drained(self) -> bool:
        if self._deadline is None:
            return False
        return time.monotonic() >= self._deadline or not self._service.admission.sequences


def run_further_front_end(shared: Shared, index: int, supervisor: Connection, new_keys: Connection) -> None:
    """It sees the drain in the ledger, and stops when its pipe to the supervisor is closed."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    configure_logs(shared.settings.log_tracebacks)
    FrontEnd(shared, index, supervisor, [new_keys]).run()
    os._exit(0)
