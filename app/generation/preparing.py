"""Takes a planner through its steps: edits of the history, its lookup, media, and then prompts or plans.

The planner itself does no I/O. This is what waits for media, and decides what work must leave the event loop.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from app.context.compaction import Compactor
from app.context.measured_history import MeasuredHistory
from app.errors import CONTEXT_OVERFLOW, ApiError
from app.generation.admission import Ticket
from app.generation.attachments import has_media, plan_with_media, without_media
from app.generation.client_media import plan_with_clients_media
from app.generation.exact_history import ExactHistory
from app.generation.planning import Plan, Planner
from app.generation.task import cache_salt
from app.prompt import Conversation, Prompt, TooMuchWork
from app.rollouts.sampled_turns import Rollouts
from app.work import in_thread

Result = TypeVar("Result")

# Within these, a request is planned in a few milliseconds, which the event loop can afford.
_INLINE_NEW_CHARACTERS = 2**13
_INLINE_HISTORY_BYTES = 2**18
_INLINE_HISTORY_MESSAGES = 256


async def edit_history(planner: Planner, ticket: Ticket, *, may_compact: bool = False) -> Compactor | None:
    """Make the task's edits in the planner's copy of its history, and add them to `task.applied_edits`.

    If the history is due for a summary, this returns what makes one.
    """
    task, compact = planner.task, planner.task.compact if may_compact else None
    if not (task.edits or compact):
        return None
    assert isinstance(task.prompt, Conversation)

    async def measure(conversation: Conversation) -> float:
        draft = replace(task, prompt=conversation, forwarded_ids=None, adjusted={})
        try:
            (prompt,) = await make_prompts(replace(planner, task=draft), ticket)
        except ApiError as error:
            if error.code != CONTEXT_OVERFLOW:
                raise
            return math.inf
        return len(prompt.tokens)

    history = MeasuredHistory(
        conversation=task.prompt,
        max_model_len=planner.max_model_len,
        max_tokens=task.max_tokens,
        prompts=planner.model.prompts,
        scope=cache_salt(task, planner.caller) or "",
        measure=measure,
    )
    for edit in task.edits:
        if applied := await edit.apply(history):
            task.applied_edits.append(applied)
            if applied.kind == "truncation":  # No field of a response would say so.
                task.adjusted["history.messages"] = "omitted"
    planner.task = replace(task, prompt=history.conversation)
    compactor = Compactor(history, compact) if compact else None
    if history.has_lowered_trigger:
        task.adjusted["context_management.trigger"] = history.budget
    return compactor if compactor and await compactor.is_due() else None


async def make_plans(planner: Planner, ticket: Ticket) -> list[Plan]:
    if (rendering := planner.task.rendering) and (rendering.placed or rendering.attached):
        return await plan_with_clients_media(planner, ticket)
    if planner.rollouts:
        await _recall(planner, planner.rollouts)
    if has_media(planner.task):
        return await _settle_media(planner, ticket, planner.plans, must_fit=True)
    if plans := _plan_inline(planner):
        return plans
    return await in_thread(planner.plans)


async def make_prompts(planner: Planner, ticket: Ticket) -> list[Prompt]:
    """The task's prompts, even if they don't fit the context."""
    if planner.rollouts:
        await _recall(planner, planner.rollouts)
    if has_media(planner.task):
        return await _settle_media(planner, ticket, planner.prompts, must_fit=False)
    return await in_thread(planner.prompts)


async def _recall(planner: Planner, rollouts: Rollouts) -> None:
    task = planner.task
    assert isinstance(task.prompt, Conversation)
    planner.history = ExactHistory(rollouts, planner.model, planner.caller.key.owner)
    await planner.history.recall(
        planner.for_template(task.prompt), task, task.thinking.switch(planner.settings)
    )


async def _settle_media(
    planner: Planner, ticket: Ticket, work: Callable[[], Result], *, must_fit: bool
) -> Result:
    """Run `work`, a method of the planner, once each media part has become an item or a note."""
    if planner.model.media:
        return await plan_with_media(planner, planner.model.media, ticket, work, must_fit=must_fit)
    planner.task = await in_thread(without_media, planner.task)
    return await in_thread(work)


def _plan_inline(planner: Planner) -> list[Plan] | None:
    """Plan on the event loop, or return None if the work could hold it up.

    Doing without the thread saves 9% of a short request's CPU time.
    """
    task, body_bytes = planner.task, planner.caller.body_bytes
    if task.prompt_count > 1 or planner.history:
        return None
    # A tool that the template has not seen may take many renderings, however short it is.
    has_tools = isinstance(task.prompt, Conversation) and bool(task.prompt.tools)
    with contextlib.suppress(TooMuchWork):
        if body_bytes <= _INLINE_NEW_CHARACTERS and not has_tools:
            return planner.plans(on_loop=True)
        # An agent's next turn is long, but nearly all of it has been tokenized before.
        is_history = (
            isinstance(task.prompt, Conversation) and len(task.prompt.messages) <= _INLINE_HISTORY_MESSAGES
        )
        if is_history and body_bytes <= _INLINE_HISTORY_BYTES:
            return planner.plans(max_new=_INLINE_NEW_CHARACTERS, on_loop=True)
    return None
