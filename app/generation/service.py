"""The way in for every protocol: is the model serving, is there room, and what will run."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from app.errors import Refusal, unavailable
from app.generation.admission import Admission
from app.generation.constraints import needs_grammar
from app.generation.generation import Generation
from app.generation.model import Model
from app.generation.planning import Plan, Planner
from app.generation.task import Caller, Task
from app.keys import Key
from app.metrics import ADJUSTMENTS
from app.prompt import Conversation, Prompt, TooMuchWork
from app.settings import Settings

if TYPE_CHECKING:
    from app.engine.client import Engine

# Within these, a request is prepared in a few milliseconds, and a hop to a thread would only add to them.
_NEW_CHARACTERS = 2**13
_HISTORY_BYTES = 2**18
_HISTORY_MESSAGES = 512


class Service:
    def __init__(self, settings: Settings, keys: list[Key], admission: Admission) -> None:
        self.settings = settings
        self.keys = keys
        self.admission = admission
        # Whether an engine has been attached and lost.
        self.has_served = False
        self._model: Model | None = None
        self._engine: Engine | None = None

    @property
    def ready(self) -> bool:
        return self.admission.all_attached and not self.admission.draining

    def attach(self, model: Model, engine: "Engine") -> None:
        self._model, self._engine = model, engine
        self.admission.note_attached(True)

    def detach(self, refusal: Refusal | None = None) -> None:
        engine, self._engine = self._engine, None
        if engine:
            self.admission.note_attached(False)
            self.has_served = True
            engine.close(refusal)

    def flush_metrics(self) -> None:
        if self._engine:
            self._engine.flush_metrics()

    def serving(self) -> tuple[Model, "Engine"]:
        if self.admission.draining:
            raise unavailable("The server is shutting down. Try again.", "shutting_down", 1)
        if self._model and self._engine and self.admission.all_attached:
            return self._model, self._engine
        if self.has_served:
            raise unavailable("The engine is being restarted. Try again.", "engine_unavailable")
        raise unavailable("The model is loading. Try again.", "model_loading")

    async def prepare(self, task: Task, caller: Caller) -> Generation:
        """Refuses all that can be refused without the engine. The caller must `close` the result."""
        planner = self._planner(task, caller)
        prompts = 1 if isinstance(task.prompt, Conversation) else len(task.prompt)
        self._clamp_n(planner, prompts)
        ticket = self.admission.admit(caller.key, prompts * task.n)
        try:
            plans = _plan_now(planner, prompts) or await asyncio.to_thread(planner.plans)
            ticket.queue(sum(len(plan.prompt.tokens) for plan in plans))
            generation = Generation(task, caller, planner.model, planner.engine, self.settings, plans, ticket)
        except BaseException:
            ticket.close()
            raise
        for field in task.adjusted:
            ADJUSTMENTS.labels(field).inc()
        return generation

    async def render(self, task: Task, caller: Caller) -> list[Prompt]:
        """The prompts that `task` would run, even if they don't fit the context."""
        planner = self._planner(task, caller)
        ticket = self.admission.admit(caller.key, 1)
        try:
            return await asyncio.to_thread(planner.prompts)
        finally:
            ticket.close()

    def _planner(self, task: Task, caller: Caller) -> Planner:
        model, engine = self.serving()
        model.check_name(task.model)
        return Planner(task, caller, model, engine, self.settings)

    def _clamp_n(self, planner: Planner, prompts: int) -> None:
        task, room = planner.task, self.admission.most_sequences(planner.caller.key)
        if prompts > room:
            raise Refusal(f"At most {room} prompts can run at once here. Send fewer.", param="prompt")
        most = min(planner.engine.max_num_seqs or self.settings.max_n, room // prompts)
        if task.n > most:
            task.n = task.adjusted["n"] = most


def _plan_now(planner: Planner, prompts: int) -> list[Plan] | None:
    """None if the work could hold up the event loop."""
    task, size = planner.task, planner.caller.body_bytes
    if prompts > 1 or task.sampling.bad_words or needs_grammar(task.tools, task.format):
        return None
    if size <= _NEW_CHARACTERS:
        return planner.plans()
    # An agent's next turn is long, but nearly all of it has been tokenized before.
    given = task.prompt
    if (
        isinstance(given, Conversation)
        and size <= _HISTORY_BYTES
        and len(given.messages) <= _HISTORY_MESSAGES
    ):
        with contextlib.suppress(TooMuchWork):
            return planner.plans(_NEW_CHARACTERS)
    return None
