"""Reads a body on the event loop if it is small, and otherwise in a thread."""

from collections.abc import Callable
from typing import TypeVar

from app.api.fields.history_builder import HistoryBody
from app.api.fields.parsing import Body, check_weight, parse
from app.api.fields.resent_bodies import parse_resent
from app.generation.task import Caller
from app.json_types import count_marks
from app.settings import Settings
from app.work import in_thread

Result = TypeVar("Result")

# Work on a body with more bytes, or more brackets and commas, would hold up every stream.
_INLINE_BYTES = 2**18
_INLINE_MARKS = 2**13


async def read_json(data: bytes, model: type[Body], caller: Caller, settings: Settings) -> Body:
    """Decode and validate a body. Raises a 413 if that would cost too much, and a 400 for any fault in it."""
    caller.body_bytes = len(data)
    if len(data) > _INLINE_BYTES:
        await in_thread(check_weight, data, settings.max_body_bytes)
    elif len(data) > _INLINE_MARKS:
        caller.has_many_values = count_marks(data) > _INLINE_MARKS
    if issubclass(model, HistoryBody):
        return await work_on_body(caller, lambda: parse_resent(data, model, caller.key.cache_owner))
    return await work_on_body(caller, lambda: parse(data, model))


async def work_on_body(caller: Caller, work: Callable[[], Result]) -> Result:
    """Run `work`, whose time grows with the size of the caller's body."""
    if caller.body_bytes > _INLINE_BYTES or caller.has_many_values:
        return await in_thread(work)
    return work()
