"""The supervisor's side of its pipes to the front-ends."""

import contextlib
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait

from app.engine.launch.deadline import RestartDeadline
from app.engine.launch.messages import (
    Complaint,
    Death,
    FrontEndGone,
    Losses,
    Notice,
    Stage,
    ToFrontEnd,
    ToSupervisor,
    TrialBegins,
    TrialsOver,
)
from app.errors import StartupError


class FrontEnds:
    """For one start of the engine. A front-end that has ended has a closed pipe, and is not waited for."""

    def __init__(self, pipes: list[Connection], start: int, deadline: RestartDeadline) -> None:
        self._pipes = pipes
        self.serving_since: float | None = None
        self._start = start
        self._deadline = deadline
        self._is_down = False
        self._awaiting_trials = list(pipes)
        self._holding_trials: Connection | None = None
        self._losses: dict[Connection, Losses] = {}

    @property
    def open_pipes(self) -> list[Connection]:
        return [pipe for pipe in self._pipes if not pipe.closed]

    def pass_on(self, stage: Stage, payloads: Sequence[bytes]) -> None:
        """Each front-end gets its own payload."""
        for pipe, payload in zip(self._pipes, payloads, strict=True):
            _send(pipe, Notice(stage, self._start, payload))
        if stage is Stage.READY:
            self._next_trials()

    def tell_all(self, message: ToFrontEnd) -> None:
        for pipe in self._pipes:
            _send(pipe, message)

    def hear(self, pipe: Connection) -> Complaint | None:
        """Read one message. Returns it if its front-end has lost this start of the engine."""
        try:
            message: ToSupervisor = pipe.recv()
        except (EOFError, OSError):
            return self._note_gone(pipe)
        if isinstance(message, Losses):
            self._losses[pipe] = message
        elif isinstance(message, TrialBegins):
            self._deadline.begin_trial(message.max_seconds)
        elif isinstance(message, TrialsOver):
            self._deadline.end_trial()
            self._next_trials()
        elif message.start is None:
            raise StartupError(message.reason)
        elif message.start == self._start:
            return message
        return None

    def tell_down(self) -> None:
        self._is_down = True
        self.tell_all(Notice(Stage.DOWN, self._start))

    def losses(self, stopping: threading.Event) -> list[Losses]:
        """Wait for every front-end's answer to `tell_down`."""
        while any(pipe not in self._losses for pipe in self.open_pipes) and not stopping.is_set():
            readable = wait(self.open_pipes, timeout=0.1)
            for pipe in self.open_pipes:
                if pipe in readable:
                    self.hear(pipe)
        return list(self._losses.values())

    def _note_gone(self, pipe: Connection) -> Complaint | None:
        pipe.close()
        self.tell_all(FrontEndGone(self._pipes.index(pipe)))
        if pipe is not self._holding_trials:
            return None
        # Its suspect may still be in the engine, and would get another front-end's convicted.
        return Complaint(self._start, "A front-end ended during its trials.", Death.FROZEN)

    def _next_trials(self) -> None:
        if self._is_down:
            return
        self._awaiting_trials = [pipe for pipe in self._awaiting_trials if not pipe.closed]
        self._holding_trials = self._awaiting_trials.pop(0) if self._awaiting_trials else None
        if self._holding_trials:
            _send(self._holding_trials, Notice(Stage.TRIALS, self._start))
        else:
            self.serving_since = time.monotonic()
            self._deadline.note_serving()
            self.tell_all(Notice(Stage.SERVING, self._start))


def _send(pipe: Connection, message: ToFrontEnd) -> None:
    with contextlib.suppress(OSError):  # A front-end that has died is noticed on reading.
        pipe.send(message)
