"""One admitted request: its choices, from the engine's first output to the last."""

import asyncio
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from app import metrics
from app.errors import Refusal
from app.generation.admission import Ticket
from app.generation.choice import Choice
from app.generation.delta import Delta
from app.generation.model import Model
from app.generation.planning import Plan
from app.generation.scoring import wait_for_scores
from app.generation.task import Caller, Task
from app.settings import Settings

if TYPE_CHECKING:
    from app.engine.client import Engine


class Sink(Protocol):
    """Where a generation goes. It is called from the task that reads the engine, and must never wait."""

    def deliver(self, choice: Choice, deltas: list[Delta]) -> None:
        """One engine step of a choice. On its last, `choice.finish_reason` is set."""

    def end(self, refusal: Refusal | None) -> None:
        """Every choice has finished, or the generation has failed. Nothing follows."""


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class Generation:
    def __init__(
        self,
        task: Task,
        caller: Caller,
        model: Model,
        engine: "Engine",
        settings: Settings,
        plans: list[Plan],
        ticket: Ticket,
    ) -> None:
        self.task = task
        self.caller = caller
        self.model = model
        self.settings = settings
        self.plans = plans
        self.falls_back = settings.content_fallback == "on" and task.format is None
        self._engine = engine
        self._ticket = ticket
        self.closed = False
        sequences = [(plan, request.request_id) for plan in plans for request in plan.requests]
        self.choices = [Choice(self, plan, index, id_) for index, (plan, id_) in enumerate(sequences)]
        self.unfinished = len(self.choices)

    @property
    def usage(self) -> Usage:
        return Usage(
            sum(len(plan.prompt.tokens) for plan in self.plans),
            sum(choice.cached_tokens for choice in self.choices[:: self.task.n]),
            sum(choice.tokens for choice in self.choices),
            sum(choice.reasoning_tokens for choice in self.choices),
        )

    async def start(self, sink: Sink) -> None:
        """The caller keeps `sink` and this alive until it has called `close`."""
        self._sink: Sink = weakref.proxy(sink)
        for choice in self.choices:
            choice.deliver = sink.deliver
        n = self.task.n
        for at, plan in enumerate(self.plans):
            choices = self.choices[at * n : (at + 1) * n]
            receivers = wait_for_scores(self, choices) if self.task.write_scores else choices
            if not self.closed:
                await self._engine.submit(plan.order, plan.requests, receivers)
            if at:
                await asyncio.sleep(0)  # A large batch must not hold up other streams.

    def close(self) -> None:
        """Abort whatever still runs, and give back the request's place. Safe to repeat."""
        if self.closed:
            return
        self.closed = True
        for choice in self.choices:
            self._engine.end(choice.sequence_id, finished=False)
            choice.detach()
        self._ticket.close()
        usage, key = self.usage, self.caller.key.name
        if usage.completion_tokens or not self.unfinished:
            metrics.USAGE.labels(key, "prompt").inc(usage.prompt_tokens)
            metrics.USAGE.labels(key, "completion").inc(usage.completion_tokens)

    def prefilled(self, choice: Choice) -> None:
        self._ticket.prefilled(len(choice.plan.prompt.tokens))

    def finished(self, choice: Choice, deltas: list[Delta]) -> None:
        self._engine.end(choice.sequence_id, finished=True)
        self._ticket.finished(1)
        self.unfinished -= 1
        choice.deliver(choice, deltas)
        if not (self.unfinished or self.closed):
            self._sink.end(None)
            self.close()

    def fail(self, refusal: Refusal) -> None:
        if not self.closed:
            metrics.FAILURES.labels(refusal.code or "invalid_request").inc()
            self.close()
            self._sink.end(refusal)
