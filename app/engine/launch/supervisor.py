"""Starts the engine, restarts it when it dies or stalls, and tells each front-end where it is."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from threading import TIMEOUT_MAX, Timer

from app.engine.device import keep_device
from app.engine.launch.blame import Blame
from app.engine.launch.pipe_messages import (
    ENGINE_EXITED,
    Death,
    DeathReport,
    Diagnosis,
    FailureReport,
    FrontEndGone,
    HostReport,
    Notice,
    Stage,
    ToFrontEnd,
    ToSupervisor,
    TrialBegins,
    TrialsOver,
)
from app.engine.launch.process_group import EngineGroup
from app.errors import StartupError
from app.logs import log_failure, logger
from app.metrics import ENGINE_RESTARTS, HELD_OFF_SENDERS, QUARANTINED_REQUESTS
from app.settings import Settings

# A restart may take this many times as long as the first launch, which often downloads and compiles too.
_DEADLINE_MULTIPLE = 3
_MIN_DEADLINE_SECONDS = 120

# An engine that served this long has ended a run of failures.
_STABLE_SECONDS = 60
_FIRST_BACK_OFF = 1
_MAX_BACK_OFF = 30
_PROGRESS_SECONDS = 20
_STOP_SECONDS = 5
# A process that is stuck in a driver outlives SIGKILL, and the server must exit all the same.
_MAX_STOP_SECONDS = 40


class RestartDeadline:
    """Bounds the time from the engine's death until it serves again.

    After a GPU fault a driver may hang, and engines on other nodes may never come back. `/health` stays 200
    meanwhile, so only the server's exit makes anything replace it.

    Launches that fail share one deadline. A search for a culprit has bounds of its own, on each trial and on
    their number, so the clock starts anew after each trial. Its methods are for the supervisor's thread.
    """

    def __init__(self, timeout: float | None, on_overdue: Callable[[float], None]) -> None:
        """Begin to time the first launch. `on_overdue` gets the timeout, in another thread."""
        self._given_timeout = timeout
        self._on_overdue = on_overdue
        self._first_began = time.monotonic()
        # 0 until the first launch is over.
        self._timeout = 0.0
        # Set during a restart.
        self._timer: Timer | None = None
        self._due = 0.0
        self._is_in_trial = False

    def note_serving(self) -> None:
        self._settle_timeout()
        self.cancel()

    def note_death(self) -> None:
        """Start the clock, unless the engine has not served since its last death."""
        self._settle_timeout()
        self.end_trial()
        if self._timer is None:
            self._expire_in(self._timeout)

    def postpone(self, seconds: float) -> None:
        """Leave a deliberate pause out of the count."""
        if self._timer:
            self._expire_in(self._due - time.monotonic() + seconds)

    def begin_trial(self, max_seconds: float) -> None:
        self._is_in_trial = True
        self._expire_in(max_seconds + self._timeout)

    def end_trial(self) -> None:
        """Start the clock anew, if a trial has begun."""
        if self._is_in_trial:
            self._is_in_trial = False
            self._expire_in(self._timeout)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _settle_timeout(self) -> None:
        if self._timeout:
            return
        derived = max(
            math.ceil(_DEADLINE_MULTIPLE * (time.monotonic() - self._first_began)), _MIN_DEADLINE_SECONDS
        )
        self._timeout = self._given_timeout or derived
        logger.info(
            "If a restart of the engine takes over %g s, the server exits (--engine-restart-timeout)",
            self._timeout,
        )

    def _expire_in(self, seconds: float) -> None:
        self.cancel()
        self._due = time.monotonic() + seconds
        self._timer = Timer(min(seconds, TIMEOUT_MAX), self._on_overdue, [self._timeout])
        self._timer.daemon = True
        self._timer.start()


class FrontEnds:
    """The supervisor's side of its pipes to the front-ends, for one launch of the engine.

    A front-end that has ended has a closed pipe, and is not waited for.
    """

    def __init__(self, pipes: list[Connection], launch: int, deadline: RestartDeadline) -> None:
        self._pipes = pipes
        self.serving_since: float | None = None
        self._launch = launch
        self._deadline = deadline
        self._is_down = False
        self._awaiting_trials = list(pipes)
        self._holding_trials: Connection | None = None
        self._death_reports: dict[Connection, DeathReport] = {}

    @property
    def open_pipes(self) -> list[Connection]:
        return [pipe for pipe in self._pipes if not pipe.closed]

    def pass_on(self, stage: Stage, payloads: Sequence[bytes]) -> None:
        """Tell the front-ends of a stage, each with its own payload."""
        for pipe, payload in zip(self._pipes, payloads, strict=True):
            _send(pipe, Notice(stage, self._launch, payload))
        if stage is Stage.READY:
            self._next_trials()

    def tell_all(self, message: ToFrontEnd) -> None:
        for pipe in self._pipes:
            _send(pipe, message)

    def receive(self, pipe: Connection) -> FailureReport | None:
        """Read one message. Returns it if its front-end has lost this launch of the engine."""
        try:
            message: ToSupervisor = pipe.recv()
        except (EOFError, OSError):
            return self._note_gone(pipe)
        if isinstance(message, DeathReport):
            self._death_reports[pipe] = message
        elif isinstance(message, TrialBegins):
            self._deadline.begin_trial(message.max_seconds)
        elif isinstance(message, TrialsOver):
            self._deadline.end_trial()
            self._next_trials()
        elif message.launch is None:
            raise StartupError(message.reason)
        elif message.launch == self._launch:
            return message
        return None

    def tell_down(self) -> None:
        self._is_down = True
        self.tell_all(Notice(Stage.DOWN, self._launch))

    def death_reports(self, stopping: threading.Event) -> list[DeathReport]:
        """Wait for every front-end's answer to `tell_down`."""
        while any(pipe not in self._death_reports for pipe in self.open_pipes) and not stopping.is_set():
            readable = wait(self.open_pipes, timeout=0.1)
            for pipe in self.open_pipes:
                if pipe in readable:
                    self.receive(pipe)
        return list(self._death_reports.values())

    def _note_gone(self, pipe: Connection) -> FailureReport | None:
        pipe.close()
        self.tell_all(FrontEndGone(self._pipes.index(pipe)))
        if pipe is not self._holding_trials:
            return None
        # Its suspect may still be in the engine, and would get another front-end's blamed.
        return FailureReport(self._launch, "A front-end ended during its trials.", Death.FROZEN)

    def _next_trials(self) -> None:
        if self._is_down:
            return
        self._awaiting_trials = [pipe for pipe in self._awaiting_trials if not pipe.closed]
        self._holding_trials = self._awaiting_trials.pop(0) if self._awaiting_trials else None
        if self._holding_trials:
            _send(self._holding_trials, Notice(Stage.TRIALS, self._launch))
        else:
            self.serving_since = time.monotonic()
            self._deadline.note_serving()
            self.tell_all(Notice(Stage.SERVING, self._launch))


class Supervisor(threading.Thread):
    """The thread that keeps an engine running, and calls `give_up` when it can't."""

    def __init__(
        self, settings: Settings, flags: list[str], front_ends: list[Connection], give_up: Callable[[], None]
    ) -> None:
        super().__init__(name="supervisor", daemon=True)
        # Why the server can't go on.
        self.failure: str | None = None
        self._settings = settings
        self._flags = flags
        self._pipes = front_ends
        self._give_up = give_up
        self._stopping = threading.Event()
        self._blame = Blame()
        self._deadline = RestartDeadline(settings.engine_restart_timeout, self._on_overdue)
        # These two describe the latest launch.
        self._is_loaded = False
        self._was_stable = False
        # What a restart is waiting for.
        self._phase = ""

    def stop(self) -> None:
        self._stopping.set()
        self.join(_MAX_STOP_SECONDS)

    def run(self) -> None:
        try:
            self._keep_running()
        except (StartupError, OSError) as error:
            self._fail(str(error))
        except Exception as error:  # Without its supervisor, the server would look alive and never recover.
            log_failure("supervising the engine", error)
            self._fail("The engine's supervisor failed.")
        finally:
            self._deadline.cancel()

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._give_up()

    def _on_overdue(self, seconds: float) -> None:
        """Give up on a restart. This runs in the deadline's thread, since the supervisor's may be hung."""
        if not self._stopping.is_set():
            self._stopping.set()
            self._fail(
                f"The engine was not serving again {seconds:g} s after it died, while {self._phase}. "
                "Giving up. See --engine-restart-timeout."
            )

    def _keep_running(self) -> None:
        failures = 0
        for launch in itertools.count():
            front_ends = FrontEnds(self._pipes, launch, self._deadline)
            reason, death = self._run_once(front_ends)
            self._phase = "waiting for the front-ends to let go of it"
            death_reports = front_ends.death_reports(self._stopping)
            if self._stopping.is_set():
                return
            # Headless engines are never known to have loaded or to serve, so they are not restarted here.
            if launch == 0 and not self._is_loaded:
                raise StartupError(reason)
            if self._was_stable:
                failures = 0
            failures += 1
            is_last_restart = failures == self._settings.max_engine_restarts
            diagnosis = self._blame.diagnose(death_reports, death, suspect_all=is_last_restart)
            front_ends.tell_all(diagnosis)
            _log_diagnosis(diagnosis)
            if diagnosis.culprit:
                failures = 0  # The engine is sound: it had just run a harmless request.
            if failures > self._settings.max_engine_restarts and not diagnosis.is_retrial:
                raise StartupError(f"{reason} Giving up after {failures - 1} restarts in a row.")
            pause = _back_off(failures)
            logger.error("%s Starting it again%s.", reason, f" in {pause:g} s" if pause else "")
            self._deadline.postpone(pause)
            if self._stopping.wait(pause):
                return
            ENGINE_RESTARTS.inc()

    def _run_once(self, front_ends: FrontEnds) -> tuple[str, Death]:
        """Run one launch of the engine. Returns why and how it ended."""
        self._is_loaded = False
        self._phase = "loading the model or waiting for other nodes"
        group = EngineGroup(self._settings, self._flags)
        try:
            reason, death = self._watch(group, front_ends)
            self._phase = "waiting for its processes to end"
            if self._is_loaded:
                self._deadline.note_death()
            since = front_ends.serving_since
            self._was_stable = since is not None and time.monotonic() - since > _STABLE_SECONDS
            return reason, Death.FROZEN if group.is_frozen() else death
        finally:
            front_ends.tell_down()
            # An engine that is loading would finish that before it heeded SIGTERM.
            may_stop_itself = self._stopping.is_set() and (self._is_loaded or self._settings.headless)
            group.end(_STOP_SECONDS if may_stop_itself else 0)

    def _watch(self, group: EngineGroup, front_ends: FrontEnds) -> tuple[str, Death]:
        """Relay messages until this launch of the engine is over."""
        began = last_progress_line = time.monotonic()
        while not self._stopping.is_set():
            # Forked engines inherit the host's pipe and keep it open, so its death has to be polled for.
            # What it wrote before it died is still read, since that may give the reason.
            host_is_alive = group.is_alive()
            readable = wait([group.reports, *front_ends.open_pipes], timeout=0.1 if host_is_alive else 0)
            if not host_is_alive and not readable:
                return ENGINE_EXITED, group.host_death()
            if group.reports in readable and (end := self._receive_from_host(group, front_ends)):
                return end
            for pipe in front_ends.open_pipes:
                if pipe in readable and (failure := front_ends.receive(pipe)):
                    return failure.reason, failure.death
            is_loading = not self._is_loaded and not self._settings.headless
            if is_loading and time.monotonic() > last_progress_line + _PROGRESS_SECONDS:
                last_progress_line = time.monotonic()
                logger.info("Still loading the model (%d s)", last_progress_line - began)
        return "The server is stopping.", Death.KILLED

    def _receive_from_host(self, group: EngineGroup, front_ends: FrontEnds) -> tuple[str, Death] | None:
        """Read one report. If the engine is down, returns why and how."""
        try:
            report: HostReport = group.reports.recv()
        except EOFError:
            return ENGINE_EXITED, group.host_death()
        if report.stage is Stage.DOWN:
            return report.reason, report.death
        if report.device:
            keep_device(report.device)
        if report.stage is Stage.READY:
            self._is_loaded = True
            self._phase = "waiting for the front-ends to join it and hold their trials"
        front_ends.pass_on(report.stage, report.payloads)
        return None


def _send(pipe: Connection, message: ToFrontEnd) -> None:
    with contextlib.suppress(OSError):  # A front-end that has died is noticed on reading.
        pipe.send(message)


def _log_diagnosis(diagnosis: Diagnosis) -> None:
    if diagnosis.is_retrial:
        logger.warning("A suspect killed the engine, and is tried again before its sender is held off.")
    if diagnosis.culprit:
        QUARANTINED_REQUESTS.inc()
    if diagnosis.hold:
        HELD_OFF_SENDERS.inc()
        sender, seconds, _ = diagnosis.hold
        logger.error("%s is held off for %g s: its requests keep killing the engine.", sender, seconds)


def _back_off(failures: int) -> float:
    """The seconds before a restart. The first is immediate: replies are waiting, and the GPU is free."""
    if failures <= 1:
        return 0
    return min(_FIRST_BACK_OFF * 2 ** (failures - 2), _MAX_BACK_OFF)
