"""The receiver of a trial: a copy of a sequence that runs alone, to see whether the engine survives it."""

import asyncio
from time import monotonic

from app.engine.request import Ending
from app.errors import ApiError
from logprobs import Rows

# An engine that exits takes its unsent outputs with it, so the fatal step may lie a little past the last
# token that arrived: a few steps of a slow engine, or a few milliseconds of a fast one.
_MIN_STEPS = 4
_MIN_SECONDS = 0.05


class TrialReceiver:
    """Discards the output."""

    def __init__(self, sequence_id: str) -> None:
        self.sequence_id = sequence_id
        self.has_run_enough = asyncio.Event()
        self._steps = 0
        self._began = 0.0

    def begin(self, cached_tokens: int, prompt_rows: Rows | None) -> None:
        self._began = monotonic()

    def advance(self, tokens: list[int], rows: Rows | None, ending: Ending | None) -> None:
        self._steps += 1
        if ending or (self._steps >= _MIN_STEPS and monotonic() - self._began >= _MIN_SECONDS):
            self.has_run_enough.set()

    def fail(self, error: ApiError) -> None:
        self.has_run_enough.set()

    def output(self) -> list[int]:
        return []
