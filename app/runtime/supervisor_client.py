"""A front-end's side of the supervisor's protocol: it loads the model's parts, and joins each launch."""

import asyncio
import contextlib
import gc
import importlib
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from app.engine.device import default_stall_seconds, describe_device
from app.engine.launch.pipe_messages import (
    Death,
    DeathReport,
    Diagnosis,
    FailureReport,
    Notice,
    Stage,
    ToFrontEnd,
    ToSupervisor,
    TrialBegins,
    TrialsOver,
)
from app.errors import ApiError, StartupError, one_line
from app.generation.served_model import ServedModel
from app.generation.service import Service
from app.heap import settle_heap
from app.logs import log_failure, logger
from app.lora_adapters import Loader
from app.pooling.pooling_model import PoolingModel
from app.prompt import PromptError

if TYPE_CHECKING:
    from app.engine.client.engine import Engine

_Send = Callable[[ToSupervisor], None]


class SupervisorClient(threading.Thread):
    """Reads the supervisor's messages, loads the tokenizer and template, and connects to each engine.

    It is a thread, because importing vLLM and loading a tokenizer take seconds, and the port answers
    meanwhile. It leaves whatever touches the service to the event loop.
    """

    def __init__(
        self,
        service: Service,
        supervisor: Connection,
        index: int,
        on_serving: Callable[[], None],
        on_orphaned: Callable[[], None],
    ) -> None:
        """`on_serving` is called each time that an engine serves, and `on_orphaned` if the pipe closes."""
        super().__init__(name="supervisor-client", daemon=True)
        self._loop = asyncio.get_running_loop()
        self._service = service
        self._supervisor = supervisor
        self._index = index
        self._on_serving = on_serving
        self._on_orphaned = on_orphaned
        self._model: ServedModel | None = None
        self._link: _EngineLink | None = None
        # A long message blocks until the supervisor reads it, and that may be busy killing the engine.
        self._sender = ThreadPoolExecutor(1, "supervisor-sender")

    def run(self) -> None:
        try:
            gc.disable()  # Nearly all that loading makes will last, so collecting would only cost time.
            # The host is importing vLLM too, so this is done by the time that its first notice comes.
            importlib.import_module("app.engine.client.engine")
            while True:
                self._handle(self._supervisor.recv())
        except (EOFError, ConnectionError):
            self._on_loop(self._on_orphaned)
        except Exception as error:
            if self._service.settings.log_tracebacks:
                logger.exception("The model's tokenizer or template failed to load")
            reason = one_line(error)
            if not isinstance(error, StartupError | PromptError):
                reason = f"Can't prepare the model: {reason}"
            self._send(FailureReport(None, reason))

    def _handle(self, message: ToFrontEnd) -> None:
        if isinstance(message, Diagnosis):
            self._on_loop(self._service.recovery.take_diagnosis, message)
        elif isinstance(message, Notice):
            self._follow(message)
        elif self._link:
            self._on_loop(self._link.abort_front_end, message.front_end)

    def _follow(self, message: Notice) -> None:
        if self._link is None or self._link.launch != message.launch:
            self._link = _EngineLink(self._service, message.launch, self._send, self._on_serving)
        match message.stage:
            case Stage.CONFIGURED:
                self._config = pickle.loads(message.payload)
                if self._model is None:
                    self._load()
            case Stage.READY:
                # Connecting blocks for minutes if the engine dies first, and the next launch must not wait.
                arguments = (self._link, self._config, message.payload)
                threading.Thread(target=self._connect, args=arguments, daemon=True).start()
            case Stage.TRIALS:
                self._on_loop(self._link.may_hold_trials.set)
            case Stage.SERVING:
                self._on_loop(self._link.may_serve.set)
            case Stage.DOWN:
                self._on_loop(self._link.leave)

    def _load(self) -> None:
        from app.engine.client.checkpoint import Checkpoint
        from app.engine.client.engine import Connector

        settings = self._service.settings
        checkpoint = Checkpoint(self._config, settings, describe_device(settings.device))
        model_class = PoolingModel if checkpoint.pooling else ServedModel
        self._model = model_class(checkpoint, settings)
        pieces = self._model.vocabulary.pieces
        self._connector = Connector(
            checkpoint, pieces, self._index, settings.api_server_count, self._service.mode
        )
        settle_heap()

    def _connect(self, link: "_EngineLink", config: Any, addresses: bytes) -> None:
        try:
            engine = self._connector.connect(config, pickle.loads(addresses))
        except Exception as error:
            log_failure("connecting to the engine", error)
            self._send(FailureReport(link.launch, "The engine could not be reached."))
        else:
            self._on_loop(link.join, self._model, engine)

    def _send(self, message: ToSupervisor) -> None:
        """Send a message from any thread. If that fails, the supervisor is gone, and `run` finds out."""
        self._sender.submit(self._supervisor.send, message)

    def _on_loop(self, callback: Callable[..., None], *args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed: the server is exiting.
            self._loop.call_soon_threadsafe(callback, *args)


class _EngineLink:
    """Takes a front-end through one launch of the engine: joining, trials, serving, and leaving.

    Its methods run on the event loop.
    """

    def __init__(self, service: Service, launch: int, send: _Send, on_serving: Callable[[], None]) -> None:
        self.launch = launch
        self.may_hold_trials = asyncio.Event()
        self.may_serve = asyncio.Event()
        self._service = service
        self._send = send
        self._on_serving = on_serving
        self._engine: Engine | None = None
        self._leaving: asyncio.Task[None] | None = None

    def join(self, model: ServedModel, engine: "Engine") -> None:
        """Start to use an engine that has been connected, unless it has died meanwhile."""
        if self._leaving:
            engine.close()
            return
        default = default_stall_seconds(model.checkpoint.device)
        try:
            engine.start(self._service.settings.engine_stall_timeout or default, self._on_lost)
        except StartupError as error:
            self._send(FailureReport(None, str(error)))
            return
        self._engine = engine
        engine.spawn(self._serve(model, engine))

    def leave(self) -> None:
        """Let go of an engine that is down, and report what ran on it. Safe to repeat."""
        if self._leaving is None:
            self._leaving = asyncio.create_task(self._report_death())

    def abort_front_end(self, index: int) -> None:
        """Abort the sequences of a front-end that has died. It can have none until this one has joined."""
        if self._engine and not self._leaving:
            self._engine.spawn(self._engine.abort_front_end(index))

    async def _serve(self, model: ServedModel, engine: "Engine") -> None:
        if model.checkpoint.lora:
            try:
                await self._serve_adapters(model, engine)
            except ApiError as error:
                self._send(FailureReport(None, f"--lora-modules: {error.message}"))
                return
        try:
            await engine.learn_task()
        except StartupError as error:
            self._send(FailureReport(None, str(error)))
            return
        await engine.weights.restore_version()
        await self.may_hold_trials.wait()
        await self._service.recovery.try_suspects(
            engine, on_trial=lambda: self._send(TrialBegins(engine.max_trial_seconds))
        )
        self._send(TrialsOver(self.launch))
        await self.may_serve.wait()
        self._service.attach(model, engine)
        self._on_serving()
        await self._service.recovery.resume(engine)

    async def _serve_adapters(self, model: ServedModel, engine: "Engine") -> None:
        """Publish the adapters' usage, and in the first front-end load those of `--lora-modules`.

        The others wait for that, since none serves until all have held their trials.
        """
        service = self._service
        engine.spawn(service.adapter_usage.keep_published())
        loader = Loader(service.adapters, model.checkpoint, engine)
        if service.has_served:
            await loader.restore_slots()
        elif service.admission.front_end == 0:
            await loader.load_all(service.settings.lora_modules)

    def _on_lost(self, reason: str, was_killed: bool) -> None:
        if self._leaving is None:
            self._send(FailureReport(self.launch, reason, Death.KILLED if was_killed else Death.FAILED))
            self.leave()

    async def _report_death(self) -> None:
        try:
            self._send(await self._service.lose(self._engine) if self._engine else DeathReport())
        except Exception as error:  # The supervisor would wait for the report for ever.
            log_failure("letting go of the engine", error)
            self._send(FailureReport(None, "A front-end could not let go of the engine."))
        self._engine = None
