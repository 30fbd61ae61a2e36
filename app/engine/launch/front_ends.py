"""The supervisor's side of its pipes to the front-ends."""

import contextlib
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait

from app.engine.launch.messages import Complaint, Losses, Notice, Stage, TrialsOver, Verdict
from app.errors import StartupError


class FrontEnds:
    """For one start of the engine."""

    def __init__(self, pipes: list[Connection], start: int) -> None:
        self._pipes = pipes
        self.serving_since: float | None = None
        self._start = start
        self._is_down = False
        self._awaiting_trials = list(pipes)
        self._losses: dict[Connection, Losses] = {}

    def pass_on(self, stage: Stage, payloads: Sequence[bytes]) -> None:
        """Each front-end gets its own payload."""
        for pipe, payload in zip(self._pipes, payloads, strict=True):
            _send(pipe, Notice(stage, self._start, payload))
        if stage is Stage.READY:
            self._next_trials()

    def tell_all(self, message: Notice | Verdict) -> None:
        for pipe in self._pipes:
            _send(pipe, message)

    def hear(self, pipe: Connection) -> Complaint | None:
        """Read one message. Returns it if its front-end has lost this start of the engine."""
        try:
            message: Complaint | TrialsOver | Losses = pipe.recv()
        except (EOFError, ConnectionError):
            raise StartupError("A front-end process died.") from None
        if isinstance(message, Losses):
            self._losses[pipe] = message
        elif isinstance(message, TrialsOver):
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
        while len(self._losses) < len(self._pipes) and not stopping.is_set():
            readable = wait(self._pipes, timeout=0.1)
            for pipe in self._pipes:
                if pipe in readable:
                    self.hear(pipe)
        return list(self._losses.values())

    def _next_trials(self) -> None:
        if self._is_down:
            return
        if self._awaiting_trials:
            _send(self._awaiting_trials.pop(0), Notice(Stage.TRIALS, self._start))
        else:
            self.serving_since = time.monotonic()
            self.tell_all(Notice(Stage.SERVING, self._start))


def _send(pipe: Connection, message: Notice | Verdict) -> None:
    with contextlib.suppress(OSError):  # A front-end that has died is noticed on reading.
        pipe.send(message)
