"""Gives a plan its grammar, and refuses a request whose other fields leave that grammar no way to end."""

from dataclasses import replace
from typing import TYPE_CHECKING

from app.engine.grammar import restricting_fields
from app.errors import ApiError
from app.generation.planning import Plan
from app.generation.task import Task
from parsers import Start

if TYPE_CHECKING:
    from app.engine.client.engine import Engine

# The engine is sent the grammar with each choice, and keeps each copy.
MAX_GRAMMAR_CHARACTERS = 2**25


async def constrain(plan: Plan, task: Task, engine: "Engine") -> None:
    assert plan.grammar_request
    compiler, scope = plan.compiler, plan.request.cache_salt
    constraint = await compiler.compile(plan.grammar_request, scope)
    max_choices = MAX_GRAMMAR_CHARACTERS // len(constraint.grammar.rules)
    if task.n * task.prompt_count > max_choices:
        message = (
            f"The grammar for {constraint.grammar.param} is too large for more than {max_choices} choices."
        )
        raise ApiError(message, param="n")
    if task.stop and task.format and task.format.kind == "json_schema":
        # A stop string may end the answer before the grammar does.
        constraint = replace(constraint, validates_answer=True)
    if fields := restricting_fields(task.sampling):
        # Reasoning can go on for ever, so only what must follow it is searched.
        answer = await compiler.compile(replace(plan.grammar_request, start=Start.CLOSED), scope)
        if await compiler.is_blocked(answer.grammar, await engine.restrictions(plan.request), scope):
            raise constraint.grammar.conflict(fields)
    plan.constraint = constraint
    plan.request.grammar = constraint.grammar
