"""Follows the supervisor in a front-end: loads the model's parts, and joins or drops the engine."""

import asyncio
import contextlib
import importlib
import pickle
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from app.errors import StartupError
from app.generation.model import Model
from app.generation.service import Service
from app.logs import log_failure, logger
from app.prompt import PromptError
from app.runtime import memory
from app.runtime.banner import announce

if TYPE_CHECKING:
    from app.engine.client import Engine

_STALL_SECONDS = 60
# One step of a large model on a few cores takes minutes.
_CPU_STALL_SECONDS = 900


class Link(threading.Thread):
    """Importing vLLM and loading a tokenizer take seconds, and the port answers meanwhile."""

    def __init__(
        self, service: Service, supervisor: Connection, index: int, url: str, orphaned: Callable[[], None]
    ) -> None:
        super().__init__(name="link", daemon=True)
        self._loop = asyncio.get_running_loop()
        self._service = service
        self._supervisor = supervisor
        self._index = index
        self._url = url
        self._orphaned = orphaned
        self._model: Model | None = None
        # The start of the engine that is up, and the one that the service uses.
        self._start: int | None = None
        self._joined: int | None = None

    def run(self) -> None:
        try:
            memory.begin_loading()
            importlib.import_module("app.engine.connector")
            while True:
                self._handle(*self._supervisor.recv())
        except (EOFError, ConnectionError):
            self._on_loop(self._orphaned)
        except Exception as error:
            if self._service.settings.log_tracebacks:
                logger.exception("The model's tokenizer or template failed to load")
            known = isinstance(error, StartupError | PromptError)
            message = ("" if known else "Can't prepare the model: ") + " ".join(str(error).split())
            self._on_loop(self._report, "fatal", 0, message)

    def _handle(self, kind: str, start: int, payload: bytes) -> None:
        if kind == "configured":
            self._config = pickle.loads(payload)
            if self._model is None:
                self._load()
        elif kind == "ready":
            self._start = start
            # Connecting blocks for minutes if the engine dies first, and the next start must not wait for it.
            threading.Thread(target=self._connect, args=(start, self._config, payload), daemon=True).start()
        else:
            self._start = None
            self._on_loop(self._drop, start)

    def _load(self) -> None:
        from app.engine.checkpoint import Checkpoint
        from app.engine.connector import Connector

        settings = self._service.settings
        checkpoint = Checkpoint(self._config, settings)
        self._model = model = Model(checkpoint, settings)
        self._connector = Connector(
            checkpoint, model.vocabulary.pieces, self._index, settings.api_server_count
        )
        memory.finish_loading()

    def _connect(self, start: int, config: Any, addresses: bytes) -> None:
        try:
            engine = self._connector.connect(config, pickle.loads(addresses))
        except Exception as error:
            log_failure("connecting to the engine", error)
            self._on_loop(self._report, "lost", start, "The engine could not be reached.")
        else:
            self._on_loop(self._join, start, engine)

    def _join(self, start: int, engine: "Engine") -> None:
        if start != self._start:
            return engine.close()
        assert self._model
        default = _CPU_STALL_SECONDS if self._model.checkpoint.device.fallback else _STALL_SECONDS
        engine.start(self._service.settings.engine_stall_timeout or default, partial(self._lose, start))
        self._joined = start
        self._service.attach(self._model, engine)
        if not self._service.ready:
            return  # The last front-end to join says so.
        if self._service.has_served:
            logger.info("The engine is serving again")
        else:
            announce(self._service, self._url)

    def _lose(self, start: int, reason: str) -> None:
        self._report("lost", start, reason)
        self._drop(start)

    def _drop(self, start: int) -> None:
        if start == self._joined:
            self._service.detach()

    def _report(self, kind: str, start: int, message: str) -> None:
        with contextlib.suppress(OSError):
            self._supervisor.send((kind, start, message))

    def _on_loop(self, callback: Callable[..., None], *args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed: the server is exiting.
            self._loop.call_soon_threadsafe(callback, *args)
