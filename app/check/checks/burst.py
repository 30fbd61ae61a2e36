"""Many requests at once: all finish, and none gets what belongs to another."""

import asyncio
from collections.abc import Coroutine, Iterable
from time import monotonic
from typing import Any, TypeVar

from app.check.findings import Fault, PoorAnswer, quoted
from app.check.rounding import EVERY_TOKEN, part_at_near_tie
from app.check.subject import Subject

_Done = TypeVar("_Done")

# No model writes one of these unless it is in its prompt.
_CODES = [str(pow(7, 11 + at, 899_981) + 100_000) for at in range(16)]
# A server that takes longer for one request gets a smaller burst, which it can finish within the timeout.
_SLOW_SECONDS = 5
_SMALL_BURST = 4


async def burst(subject: Subject) -> str:
    requests = [
        await subject.question(f"Repeat exactly: The ship has {code} boxes.", 16, stream=True, **EVERY_TOKEN)
        for code in _CODES
    ]
    began = monotonic()
    alone = await subject.send(requests[0])
    if monotonic() - began > _SLOW_SECONDS:
        requests = requests[:_SMALL_BURST]
    replies = await all_at_once(map(subject.send, requests))
    part_at_near_tie(alone, replies[0])
    wrong_answers = []
    for code, reply in zip(_CODES, replies, strict=False):
        text = reply.choice.reasoning + reply.choice.content
        if code not in text:
            wrong_answers.append(reply.choice.answer)
        for other, request in zip(_CODES, requests, strict=False):
            if other != code and other in text:
                message = f"Sent at the same time, one request got the number of another: {quoted(text)}."
                raise Fault(message, reply.request, request)
    summary = f"{len(replies)} streams at once all finish, and none has another's text"
    if len(wrong_answers) > len(replies) / 2:
        raise PoorAnswer(f"{summary}. Asked to repeat a number, the model wrote {quoted(wrong_answers[0])}.")
    return f"{summary}."


async def all_at_once(work: Iterable[Coroutine[Any, Any, _Done]]) -> list[_Done]:
    """The first finding ends the others, and is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    except ExceptionGroup as findings:
        raise findings.exceptions[0] from None
    return [task.result() for task in tasks]
