"""A task under its key's priority."""

from dataclasses import replace

from app.generation.task import Task
from app.keys import Key


def with_keys_priority(task: Task, key: Key) -> Task:
    asked = task.sampling.priority
    granted = key.granted_priority(asked)
    if granted == asked:
        return task
    adjusted = {**task.adjusted, "priority": granted} if asked else task.adjusted
    return replace(task, sampling=task.sampling.model_copy(update={"priority": granted}), adjusted=adjusted)
