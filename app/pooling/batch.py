"""Runs a request to a pooling model, until each of its prompts has a vector."""

import asyncio
import secrets
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
from msgspec import structs

from app import metrics
from app.engine.engine_request import Ending, EngineRequest, LoraAdapter, Pooling, Vector
from app.engine.quarantine import Quarantine, quarantined
from app.engine.sampling_options import Sampling
from app.errors import ApiError
from app.generation.admission import Ticket
from app.generation.planning import MAX_BATCH_TOKENS, cache_salt, too_many_prompts
from app.generation.service import Service, routes_of, unserved_route
from app.generation.task import Caller, Task
from app.generation.view import Usage
from app.pooling.pooling_model import PoolingModel
from app.pooling.pooling_prompts import PairPrompt, PoolingPrompts, PoolingTask
from app.settings import Settings
from app.work import checkpoint, in_thread
from logprobs import Rows

if TYPE_CHECKING:
    from app.engine.client.engine import Engine


@dataclass(slots=True)
class PoolingPlanner:
    """Does no I/O and changes nothing that it is given, so it may run in a thread."""

    task: PoolingTask
    caller: Caller
    model: PoolingModel
    max_model_len: int
    settings: Settings
    # A cross-encoder reads a query with each document. Any other model embeds the queries, then the inputs.
    joins_pairs: bool
    lora: LoraAdapter | None
    data_parallel_rank: int | None

    @property
    def params(self) -> list[str]:
        """For each request, the place in the body that it comes from."""
        alone = () if self.joins_pairs else self.task.queries
        return [each.param for each in (*alone, *self.task.inputs)]

    @property
    def adjusted(self) -> dict[str, object]:
        if (self.task.truncate_prompt or 0) > self.max_model_len:
            return {**self.task.adjusted, "truncate_prompt_tokens": self.max_model_len}
        return self.task.adjusted

    def requests(self) -> Iterator[EngineRequest]:
        task, caller = self.task, self.caller
        self._check_template_kwargs()
        pooling, sampling = self._pooling(), Sampling(priority=task.priority)
        salt = cache_salt(Task(prompt=(), cache_salt=task.cache_salt), caller, self.lora)
        total = 0
        for tokens, second_segment in self._prompts(salt or ""):
            checkpoint()
            # The body's limit is none here, since a query counts with each document.
            total += len(tokens)
            if total > MAX_BATCH_TOKENS:
                raise too_many_prompts(f"{MAX_BATCH_TOKENS} tokens")
            yield EngineRequest(
                prompt=array("i", tokens),
                n=1,
                max_tokens=0,
                sampling=sampling,
                pooling=replace(pooling, second_segment=second_segment),
                arrival=caller.arrival,
                request_id=caller.request_id,
                sender=caller.as_sender(),
                cache_salt=salt,
                lora=self.lora,
                data_parallel_rank=self.data_parallel_rank,
                trace_headers=caller.trace_headers,
            )

    def _prompts(self, scope: str) -> Iterator[PairPrompt]:
        task = self.task
        prompts = PoolingPrompts(task, self.model, self.max_model_len, self.settings, scope)
        if not self.joins_pairs:
            for each in (*task.queries, *task.inputs):
                yield prompts.single(each), None
        elif len(task.queries) == 1:
            yield from prompts.pairs(task.queries[0], task.inputs)
        else:
            for query, document in zip(task.queries, task.inputs, strict=True):
                yield from prompts.pairs(query, [document])

    def _check_template_kwargs(self) -> None:
        kwargs = self.task.score_template_kwargs
        if self.joins_pairs and self.model.score_template:
            self.model.score_template.check(kwargs)
        elif kwargs:
            param = "instruction" if "instruction" in kwargs else "chat_template_kwargs"
            message = f"{param} needs a cross-encoder with a score template, which --chat-template sets."
            raise ApiError(message, param=param)

    def _pooling(self) -> Pooling:
        pooling, traits = self.task.pooling, self.model.traits
        if pooling.dimensions is None or traits.is_matryoshka:
            return pooling
        if pooling.dimensions == traits.embedding_size:
            return replace(pooling, dimensions=None)
        raise ApiError(
            f"This model's embeddings have {traits.embedding_size} dimensions, and its configuration doesn't "
            "say that they can be shortened. If they can (Matryoshka), start the server with "
            """--hf-overrides '{"is_matryoshka": true}'.""",
            param="dimensions",
        )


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


_ACTIONS = {"/v1/embeddings": "embed", "/classify": "classify", "/score": "score or rerank"}
# A batch has this many steps' worth of sequences in the engine, which then never waits for the front-end.
_STEPS_AHEAD = 2


def admit(service: Service, task: PoolingTask, caller: Caller) -> PoolingBatch:
    """The result holds its place from now on, until it ends or is closed."""
    model, engine = service.serving()
    lora = service.adapter_for(task.model)
    if task.route not in routes_of(model, engine):
        raise unserved_route(model, engine, _ACTIONS[task.route])
    assert isinstance(model, PoolingModel)
    joins_pairs = task.route == "/score" and engine.model_task == "classify"
    priority = caller.key.granted_priority(task.priority)
    if task.priority not in (0, priority):
        task.adjusted["priority"] = priority
    task.priority = priority
    rank = caller.chosen_rank(engine.ranks)
    planner = PoolingPlanner(
        task, caller, model, engine.max_model_len, service.settings, joins_pairs, lora, rank
    )
    service.mode.check_takes_requests()
    window = min(
        len(planner.params),
        service.admission.sequence_limit(caller.key),
        _STEPS_AHEAD * (engine.max_num_seqs or service.settings.max_n),
    )
    ticket = service.admission.admit(caller.key, window)
    batch = PoolingBatch(planner, engine, ticket, window, partial(_forget, service))
    service.batches[batch.view.id] = batch
    return batch


def _forget(service: Service, batch_id: str) -> None:
    del service.batches[batch_id]
    service.recovery.forget(batch_id)
