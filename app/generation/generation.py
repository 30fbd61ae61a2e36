"""One admitted request, from its submission to the engine until its last choice ends."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from app import metrics
from app.engine.engine_request import EngineRequest, Receiver
from app.engine.quarantine import Quarantine, quarantined
from app.errors import ApiError
from app.generation.admission import Ticket
from app.generation.choice import Choice
from app.generation.constraining import constrain
from app.generation.delta import Delta
from app.generation.planning import Plan
from app.generation.receivers import (
    ChoiceReceiver,
    ValidatingReceiver,
    Validation,
    hold_until_scored,
    score_prompt,
)
from app.generation.view import GenerationView

if TYPE_CHECKING:
    from app.engine.client.engine import Engine


class Subscriber(Protocol):
    """Follows a generation. It is called from the task that reads the engine, and must never wait."""

    def deliver(self, choice: Choice, deltas: list[Delta]) -> None:
        """One engine step of a choice. On its last, `choice.finish_reason` is set."""

    def end(self, error: ApiError | None) -> None:
        """Every choice has finished, or the generation has failed. Nothing follows."""


class Generation:
    """The service owns it. It runs until it finishes or fails, or until its last subscriber leaves."""

    def __init__(
        self, view: GenerationView, plans: list[Plan], ticket: Ticket, on_close: Callable[[str], None]
    ) -> None:
        self.view = view
        self.unfinished = len(view.choices)
        self.has_grammar = plans[0].grammar_request is not None
        self.closed = False
        self._plans = plans
        self._ticket = ticket
        self._on_close = on_close
        self._subscribers: tuple[Subscriber, ...] = ()
        self._observer: Subscriber | None = None
        self._engine: Engine | None = None
        self.is_submitted = False
        # Work in the grammars' sandbox.
        self._jobs: set[asyncio.Task[None]] = set()
        if ticket.key.tokens_per_minute:
            ticket.count_output(lambda: view.usage.completion_tokens)

    @property
    def has_begun(self) -> bool:
        """Until then nothing is lost if the client must send it again."""
        return self.is_submitted and self.view.first_token_at is not None

    @property
    def requests(self) -> list[EngineRequest]:
        return [plan.request for plan in self._plans]

    def subscribe(self, subscriber: Subscriber) -> None:
        """It gets the steps from now on."""
        self._subscribers = (*self._subscribers, subscriber)

    def observe(self, observer: Subscriber) -> None:
        """Subscribe one that doesn't keep it running. Its `end` is also called when the others have left."""
        self._observer = observer
        self.subscribe(observer)

    def unsubscribe(self, subscriber: Subscriber) -> None:
        """Safe to repeat."""
        if self.closed:
            return
        self._subscribers = tuple(each for each in self._subscribers if each is not subscriber)
        if self._subscribers in ((), (self._observer,)):
            self._end(None)

    async def submit(self, engine: "Engine", quarantine: Quarantine) -> None:
        """Give each prompt to the engine. Raises `ApiError` if the engine won't take one."""
        self._engine = engine
        n = self.view.task.n
        for number, plan in enumerate(self._plans):
            if number > 0:
                await asyncio.sleep(0)  # A large batch must not hold up other streams.
            choices = self.view.choices[number * n : (number + 1) * n]
            if plan.grammar_request and not self.closed:
                await self._constrain(plan, choices, engine)
            if self.closed:
                return
            if quarantine.holds(plan.request):
                raise quarantined()
            if number == 0 and (refusal := quarantine.refusal_of(plan.request.sender)):
                raise refusal
            await engine.submit(plan.request, self._receivers(plan, choices))
        self.is_submitted = True

    async def resume(self, engine: "Engine") -> None:
        """Move the unfinished sequences from an engine that has died to this one."""
        assert self._engine
        closed, self._engine = self._engine, engine
        try:
            await engine.resume(closed, list(map(self.sequence_id, self.view.choices)))
        except ApiError as error:
            self.fail(error)

    def give_up(self, error: ApiError) -> None:
        """Fail, when the engine that it was given to is closed."""
        if self._engine:
            for choice in self.view.choices:
                self._engine.drop(self.sequence_id(choice))
        self.fail(error)

    def fail(self, error: ApiError) -> None:
        if not self.closed:
            metrics.FAILURES.labels(error.reason).inc()
            self._end(error)

    def close(self) -> None:
        """Abort whatever still runs, and give back the request's place. Safe to repeat."""
        if self.closed:
            return
        self.closed = True
        # A subscriber refers to this too, and the cycle would keep the prompt until the next collection.
        self._subscribers = ()
        for choice in self.view.choices:
            if not choice.finish_reason:
                self.end_sequence(choice)
        for job in self._jobs:
            job.cancel()
        self._ticket.close()
        self._on_close(self.view.id)
        self._record_usage()

    def sequence_id(self, choice: Choice) -> str:
        return f"{self.view.id}-{choice.index}"

    def note_prefilled(self, choice: Choice) -> None:
        self.view.first_token_at = self.view.first_token_at or time.time()
        transfer = self._plans[0].request.kv_transfer
        if transfer and transfer.remote_prefill_cached_tokens is not None:
            # To this engine the whole prompt was cached. The client is told what the prefill leg found.
            choice.cached_tokens = transfer.remote_prefill_cached_tokens
        if choice.index % self.view.task.n == 0:  # Admission counted the prompt once.
            self._ticket.prefilled(len(choice.prompt.tokens))

    def end_sequence(self, choice: Choice) -> None:
        """The engine may not know that the choice is over: it sees no stop string, and no client."""
        if self._engine:
            self._engine.end(self.sequence_id(choice), finished=choice.finish_reason is not None)

    def deliver(self, choice: Choice, deltas: list[Delta]) -> None:
        if choice.finish_reason:
            self._ticket.finished(1)
            self.unfinished -= 1
        for subscriber in self._subscribers:
            subscriber.deliver(choice, deltas)
        if not self.unfinished:
            self._end(None)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The work is cancelled if the generation closes."""
        job = asyncio.create_task(work)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job

    async def _constrain(self, plan: Plan, choices: Sequence[Choice], engine: "Engine") -> None:
        job = self.spawn(constrain(plan, self.view.task, engine))
        await asyncio.wait([job])
        if job.cancelled():
            return
        job.result()
        assert plan.constraint
        self.view.adjusted |= dict.fromkeys(plan.constraint.relaxed, "relaxed")

    def _receivers(self, plan: Plan, choices: Sequence[Choice]) -> Sequence[Receiver]:
        receivers: list[ChoiceReceiver]
        if plan.constraint and (plan.constraint.validates_answer or plan.constraint.validated_tools):
            receivers = [ValidatingReceiver(self, choice, Validation(plan)) for choice in choices]
        else:
            receivers = [ChoiceReceiver(self, choice) for choice in choices]
        if self.view.task.write_scores is None:
            return receivers
        score = partial(score_prompt, self.view.task, self.view.token_text, choices)
        return hold_until_scored(receivers, score)

    def _end(self, error: ApiError | None) -> None:
        subscribers = self._subscribers
        self.close()
        for subscriber in subscribers:
            subscriber.end(error)

    def _record_usage(self) -> None:
        usage = self.view.usage
        if usage.completion_tokens or not self.unfinished:
            prompt, completion = metrics.usage_counters(self._ticket.key.name)
            prompt.inc(usage.prompt_tokens)
            completion.inc(usage.completion_tokens)
