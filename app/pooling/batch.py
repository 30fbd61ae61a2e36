"""One admitted request to a pooling model, until each of its prompts has a vector."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
from msgspec import structs

from app import metrics
from app.engine.engine_request import Ending, EngineRequest, Vector
from app.engine.quarantine import Quarantine, quarantined
from app.errors import ApiError
from app.generation.admission import Ticket
from app.generation.view import Usage
from app.pooling.planning import PoolingPlanner
from app.work import in_thread
from logprobs import Rows

if TYPE_CHECKING:
    from app.engine.client.engine import Engine

# A large batch lets the event loop turn after it has submitted this many sequences.
_SUBMISSIONS_PER_TURN = 32


@dataclass(slots=True, kw_only=True)
class BatchView:
    """What may be read of a batch by the code that encodes or logs it."""

    # Can't be guessed. The engine's ids for its sequences are made from it.
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    # The name that the client used, or else the model's first.
    model_name: str
    labels: list[str | None]
    adjusted: dict[str, object]
    # By the prompt's position, for those that are done. `usage` counts the same ones.
    vectors: dict[int, Vector] = field(default_factory=dict)
    usage: Usage = field(default_factory=lambda: Usage(0, 0, 0, 0))


class PoolingBatch:
    """Each prompt is a sequence, and at most `window` of them are in the engine at once.

    So a batch of any size fits the limits on sequences, and another client's request never waits behind the
    whole of it. The request's own task runs `run`, which tops the window up as vectors come in.

    If the engine dies, `run` only waits: `Recovery` either gives the batch up or resumes it, as it does a
    generation. The vectors that have come are kept.
    """

    def __init__(
        self,
        planner: PoolingPlanner,
        engine: "Engine",
        ticket: Ticket,
        window: int,
        on_close: Callable[[str], None],
    ) -> None:
        self.view = BatchView(
            model_name=planner.task.model or planner.model.name,
            labels=planner.model.traits.labels,
            adjusted=planner.adjusted,
        )
        self.closed = False
        self._planner = planner
        self._params = planner.params
        self._engine = engine
        self._ticket = ticket
        self._window = window
        self._on_close = on_close
        self._requests: list[EngineRequest] = []
        self._submitted = 0
        # The positions of the prompts that are in the engine.
        self._running: set[int] = set()
        self._error: ApiError | None = None
        self._wake = asyncio.Event()

    @property
    def size(self) -> int:
        return len(self._params)

    @property
    def is_submitted(self) -> bool:
        """Whether the engine has taken any of it."""
        return self._submitted > 0

    @property
    def has_begun(self) -> bool:
        """Until then nothing is lost if the client must send it again."""
        return bool(self.view.vectors)

    @property
    def requests(self) -> list[EngineRequest]:
        return self._requests

    async def plan(self) -> None:
        """Tokenize every input before any runs, so that a bad one costs the engine nothing."""
        requests = takewhile(lambda _: not self.closed, self._planner.requests())
        self._requests = await in_thread(list, requests)
        if not self.closed:
            self._ticket.queue(sum(len(request.prompt) for request in self._requests))

    async def run(self, quarantine: Quarantine) -> list[Vector] | None:
        """A vector for each prompt, or None if the batch was closed for want of a client."""
        while not self.closed:
            self._wake.clear()
            await self._fill_window(quarantine)
            await self._wake.wait()
        if self._error:
            raise self._error
        if len(self.view.vectors) < len(self._params):
            return None
        return [self.view.vectors[position] for position in range(len(self._params))]

    async def resume(self, engine: "Engine") -> None:
        """Move the unfinished sequences from an engine that has died to this one."""
        closed, self._engine = self._engine, engine
        try:
            await engine.resume(closed, list(map(self.sequence_id, sorted(self._running))))
        except ApiError as error:
            self.fail(error)
        self._wake.set()

    def give_up(self, error: ApiError) -> None:
        """Fail, when the engine that it was given to is closed."""
        for position in self._running:
            self._engine.drop(self.sequence_id(position))
        self.fail(error)

    def fail(self, error: ApiError) -> None:
        if not self.closed:
            metrics.FAILURES.labels(error.reason).inc()
            self._error = error
            self.close()

    def close(self) -> None:
        """Abort whatever still runs, and give back the request's place. Safe to repeat."""
        if self.closed:
            return
        self.closed = True
        for position in self._running:
            self._engine.end(self.sequence_id(position), finished=False)
        self._ticket.close()
        self._on_close(self.view.id)
        if self.has_begun:
            metrics.USAGE.labels(self._ticket.key.name, "prompt").inc(self.view.usage.prompt_tokens)
        self._wake.set()

    def sequence_id(self, position: int) -> str:
        return f"{self.view.id}-{position}"

    def take(self, position: int, vector: Vector, cached_tokens: int) -> None:
        """Called from the task that reads the engine."""
        self._running.remove(position)
        if not np.isfinite(vector).all():
            message = f"The model gave NaN or infinity for {self._params[position]}. Its dtype may overflow."
            self.fail(ApiError(message, code="engine_error", status=500))
            return
        view, size = self.view, len(self._requests[position].prompt)
        view.vectors[position] = vector
        view.usage = structs.replace(
            view.usage,
            prompt_tokens=view.usage.prompt_tokens + size,
            cached_tokens=view.usage.cached_tokens + cached_tokens,
        )
        self._ticket.prefilled(size)
        unfinished = len(self._requests) - len(view.vectors)
        if unfinished < self._window:
            self._ticket.finished(1)
        if not unfinished:
            self.close()
        self._wake.set()

    async def _fill_window(self, quarantine: Quarantine) -> None:
        while self._can_submit():
            position = self._submitted
            if quarantine.holds(self._requests[position]):
                error = quarantined()
                error.param = self._params[position]
                raise error
            if position == 0 and (refusal := quarantine.refusal_of(self._requests[0].sender)):
                raise refusal
            self._running.add(position)
            await self._engine.submit(self._requests[position], [_VectorReceiver(self, position)])
            self._submitted += 1
            if self._submitted % _SUBMISSIONS_PER_TURN == 0:
                await asyncio.sleep(0)

    def _can_submit(self) -> bool:
        if self.closed or self._engine.is_lost:
            return False
        return self._submitted < len(self._requests) and len(self._running) < self._window


class _VectorReceiver:
    """The engine's `Receiver`. A pooling sequence has one output, which is both its first and its last."""

    def __init__(self, batch: PoolingBatch, position: int) -> None:
        self.sequence_id = batch.sequence_id(position)
        self._batch = batch
        self._position = position
        self._cached_tokens = 0

    def begin(self, cached_tokens: int, prompt_rows: Rows | None) -> None:
        self._cached_tokens = cached_tokens

    def advance(self, tokens: list[int], rows: Rows | None, ending: Ending | None) -> None:
        assert ending and ending.vector is not None
        self._batch.take(self._position, ending.vector, self._cached_tokens)

    def fail(self, error: ApiError) -> None:
        self._batch.fail(error)

    def output(self) -> list[int]:
        return []
