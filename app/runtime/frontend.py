"""One front-end process: it serves the shared port until it has been told to stop, and has drained."""

import asyncio
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection as Pipe

import uvloop

from app.errors import engine_lost, shutting_down
from app.generation.admission import Admission
from app.generation.service import Service
from app.lora.registry import Registry
from app.runtime.http_server import TICK_SECONDS, HttpServer
from app.runtime.shared import FLUSH_SECONDS, STOP_SIGNALS, Shared
from app.runtime.supervisor_client import SupervisorClient


class FrontEnd:
    def __init__(self, shared: Shared, index: int, supervisor: Pipe, key_pipes: Sequence[Pipe]) -> None:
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

    def run(self) -> None:
        # A thread that renders a long prompt must not keep the event loop from the GIL for long.
        sys.setswitchinterval(0.001)
        uvloop.run(self._serve())

    async def _serve(self) -> None:
        settings, drain, admission = self._shared.settings, self._shared.drain, self._service.admission
        if settings.api_server_count == 1:  # It is the main process.
            for number in STOP_SIGNALS:
                asyncio.get_running_loop().add_signal_handler(number, drain.on_signal, number, admission)
        serving = asyncio.create_task(self._http.serve(self._shared.listener))
        SupervisorClient(self._service, self._supervisor, self._index, self._shared.url, drain.end).start()
        while not serving.done() and not drain.is_over(admission):
            await asyncio.sleep(TICK_SECONDS)
        # Without a drain, the supervisor has given up on the engine that replies may be waiting for.
        is_waiting = not admission.all_attached and not admission.draining
        self._service.detach(engine_lost() if is_waiting else shutting_down())
        self._http.stop(int(max(min(drain.seconds_left, settings.shutdown_timeout), FLUSH_SECONDS)))
        await serving
