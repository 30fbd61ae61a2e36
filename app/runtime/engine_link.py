"""One front-end's part in one start of the engine: it joins, holds trials, serves and reports its losses."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from app.engine.device import default_stall_seconds
from app.engine.launch.messages import Complaint, Death, Losses, ToSupervisor, TrialBegins, TrialsOver
from app.errors import ApiError, StartupError
from app.generation.model import ServedModel
from app.generation.service import Service
from app.logs import log_failure
from app.lora.loading import Loader

if TYPE_CHECKING:
    from app.engine.client.engine import Engine

Send = Callable[[ToSupervisor], None]


class EngineLink:
    """Its methods are for the event loop."""

    def __init__(self, service: Service, start: int, send: Send, on_serving: Callable[[], None]) -> None:
        self.start = start
        self.may_hold_trials = asyncio.Event()
        self.may_serve = asyncio.Event()
        self._service = service
        self._send = send
        self._on_serving = on_serving
        self._engine: Engine | None = None
        self._leaving: asyncio.Task[None] | None = None

    def join(self, model: ServedModel, engine: "Engine") -> None:
        if self._leaving:
            engine.close()
            return
        default = default_stall_seconds(model.checkpoint.device)
        try:
            engine.start(self._service.settings.engine_stall_timeout or default, self._on_lost)
        except StartupError as error:
            self._send(Complaint(None, str(error)))
            return
        self._engine = engine
        engine.spawn(self._serve(model, engine))

    def leave(self) -> None:
        """The engine is down. Safe to repeat."""
        if self._leaving is None:
            self._leaving = asyncio.create_task(self._report_losses())

    def abort_front_end(self, index: int) -> None:
        """Until this front-end has joined the engine, no other can have been served by it."""
        if self._engine and not self._leaving:
            self._engine.spawn(self._engine.abort_front_end(index))

    async def _serve(self, model: ServedModel, engine: "Engine") -> None:
        if model.checkpoint.lora:
            try:
                await self._serve_adapters(model, engine)
            except ApiError as error:
                self._send(Complaint(None, f"--lora-modules: {error.message}"))
                return
        try:
            await engine.learn_task()
        except StartupError as error:
            self._send(Complaint(None, str(error)))
            return
        await self.may_hold_trials.wait()
        await self._service.recovery.try_suspects(
            engine, on_trial=lambda: self._send(TrialBegins(engine.max_trial_seconds))
        )
        self._send(TrialsOver(self.start))
        await self.may_serve.wait()
        self._service.attach(model, engine)
        self._on_serving()
        await self._service.recovery.resume(engine)

    async def _serve_adapters(self, model: ServedModel, engine: "Engine") -> None:
        """The other front-ends wait for the first, since none serves until all have held their trials."""
        service = self._service
        engine.spawn(service.adapter_usage.keep_published())
        if service.admission.front_end == 0 and not service.has_served:
            await Loader(service.adapters, model.checkpoint, engine).load_all(service.settings.lora_modules)

    def _on_lost(self, reason: str, was_killed: bool) -> None:
        if self._leaving is None:
            self._send(Complaint(self.start, reason, Death.KILLED if was_killed else Death.FAILED))
            self.leave()

    async def _report_losses(self) -> None:
        try:
            self._send(await self._service.lose(self._engine) if self._engine else Losses())
        except Exception as error:  # The supervisor would wait for the losses for ever.
            log_failure("letting go of the engine", error)
            self._send(Complaint(None, "A front-end could not let go of the engine."))
        self._engine = None
