"""Gives a plan its grammar, and refuses a request whose other fields leave that grammar no way to end."""

from dataclasses import replace
from typing import TYPE_CHECKING

from app.engine.grammar import restricting_fields
from app.generation.planning import Plan
from app.generation.task import Task
from parsers import Start

if TYPE_CHECKING:
    from app.engine.client.engine import Engine


async def constrain(plan: Plan, task: Task, engine: "Engine") -> None:
    assert plan.demand
    constraint = await plan.compiler.compile(plan.demand)
    if task.stop and task.format and task.format.kind == "json_schema":
        # A stop string may end the answer before the grammar does.
        constraint = replace(constraint, validates_answer=True)
    if fields := restricting_fields(task.sampling):
        # Reasoning can go on for ever, so only what must follow it is searched.
        answer = await plan.compiler.compile(replace(plan.demand, start=Start.CLOSED))
        if await plan.compiler.is_blocked(answer.grammar, await engine.restrictions(plan.request)):
            raise constraint.grammar.conflict(fields)
    plan.constraint = constraint
    plan.request.grammar = constraint.grammar
