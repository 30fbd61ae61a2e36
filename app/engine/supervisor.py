"""Starts the engine, starts it again when it dies or stalls, and tells each front-end where it is.

To a front-end go ("configured" | "ready" | "down", start, payload), and from one come
("lost", start, reason) and ("fatal", start, message). `start` numbers the engine's starts.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait

from app.engine.group import EngineGroup
from app.errors import StartupError
from app.logs import logger
from app.metrics import ENGINE_RESTARTS
from app.settings import Settings

# An engine that served this long has ended a run of failures.
_STABLE_SECONDS = 60
_LONGEST_BACK_OFF = 30
_PROGRESS_SECONDS = 20
_STOP_SECONDS = 5


class Supervisor(threading.Thread):
    def __init__(
        self, settings: Settings, flags: list[str], front_ends: list[Connection], give_up: Callable[[], None]
    ) -> None:
        super().__init__(name="supervisor", daemon=True)
        # Why the server can't go on.
        self.failure: str | None = None
        self._settings = settings
        self._flags = flags
        self._front_ends = front_ends
        self._give_up = give_up
        self._stopping = threading.Event()
        self._ready_at: float | None = None

    def stop(self) -> None:
        self._stopping.set()
        self.join()

    def run(self) -> None:
        try:
            self._keep_running()
        except (StartupError, OSError) as error:
            self.failure = str(error)
            self._give_up()

    def _keep_running(self) -> None:
        failures = 0
        for start in itertools.count():
            reason = self._run_once(start)
            if self._stopping.is_set():
                return
            if start == 0 and self._ready_at is None:
                raise StartupError(reason)
            stable = self._ready_at is not None and time.monotonic() - self._ready_at > _STABLE_SECONDS
            failures = 1 if stable else failures + 1
            if failures > self._settings.max_engine_restarts:
                raise StartupError(f"{reason} Giving up after {failures - 1} restarts in a row.")
            pause = min(2.0 ** (failures - 2), _LONGEST_BACK_OFF)
            logger.error("%s Starting it again in %g s.", reason, pause)
            if self._stopping.wait(pause):
                return
            ENGINE_RESTARTS.inc()

    def _run_once(self, start: int) -> str:
        self._ready_at = None
        group = EngineGroup(self._settings, self._flags)
        try:
            return self._watch(group, start)
        finally:
            self._tell("down", start, [None] * len(self._front_ends))
            group.end(_STOP_SECONDS if self._stopping.is_set() else 0)

    def _watch(self, group: EngineGroup, start: int) -> str:
        """Relay messages until this start of the engine is over, and say why it is."""
        began = noted = time.monotonic()
        while not self._stopping.is_set():
            alive = group.is_alive()
            # Forked engines inherit the host's pipes, so its death has to be polled for.
            speaking = wait([group.reports, *self._front_ends], timeout=0.1 if alive else 0)
            for link in speaking:
                assert isinstance(link, Connection)
                reason = self._hear_host(link, start) if link is group.reports else self._hear(link, start)
                if reason:
                    return reason
            if not alive and not speaking:
                return "The engine exited."
            if self._front_ends and self._ready_at is None and time.monotonic() > noted + _PROGRESS_SECONDS:
                noted = time.monotonic()
                logger.info("Still loading the model (%d s)", noted - began)
        return "The server is stopping."

    def _hear_host(self, link: Connection, start: int) -> str | None:
        try:
            kind, payload = link.recv()
        except EOFError:
            return "The engine exited."
        if kind == "failed":
            return payload
        if kind == "ready":
            self._ready_at = time.monotonic()
        self._tell(kind, start, payload)
        return None

    def _hear(self, link: Connection, start: int) -> str | None:
        try:
            kind, about, message = link.recv()
        except (EOFError, ConnectionError):
            raise StartupError("A front-end process died.") from None
        if kind == "fatal":
            raise StartupError(message)
        return message if about == start else None

    def _tell(self, kind: str, start: int, payloads: list[bytes] | list[None]) -> None:
        for link, payload in zip(self._front_ends, payloads, strict=True):
            with contextlib.suppress(OSError):  # A front-end that has died is noticed on reading.
                link.send((kind, start, payload))
