"""A client that leaves has its generation aborted.

Only the metrics show that, and they also count other clients' requests, or may be those of another replica.
So it passes on one more abort than before, fails only if the server was seen to run this request alone, and
is otherwise skipped.
"""

import asyncio
from time import monotonic

from app.check.client import frames
from app.check.findings import Fault, Skipped
from app.check.scrapes import METRICS, Scrape, scrape, scrapes
from app.check.subject import Subject
from app.check.target import SentRequest

_TOKENS = 1024
_SCRAPES = 4
_GRACE_SECONDS = 10.0
_POLL_SECONDS = 0.2


async def disconnect(subject: Subject) -> str:
    request = await subject.question("Count to a thousand.", _TOKENS, ignore_eos=True, stream=True)
    before = await scrapes(subject.client, _SCRAPES)
    during = await _leave_early(subject, request)
    aborts = {each.aborts for each in before}
    deadline = monotonic() + _GRACE_SECONDS
    after: list[Scrape] = []
    while len(after) < _SCRAPES or monotonic() < deadline:
        after.append(await scrape(subject.client))
        if after[-1].aborts - 1 in aborts and after[-1].aborts not in aborts:
            await subject.ask("Say hello.", 1)
            return "A stream that its client left was aborted, and the next request was served."
        await asyncio.sleep(_POLL_SECONDS)

    if any(each.open_sequences for each in before) or any(each.open_sequences != 1 for each in during):
        raise Skipped("Other traffic or other replicas hide whether the stream was aborted.")
    never_ended = all(each.open_sequences for each in after)
    ran_on = after[-1].generated_tokens - during[-1].generated_tokens > _TOKENS / 2
    if (never_ended or ran_on) and {each.aborts for each in after} == aborts:
        message = (
            "A generation went on after its client had left. A proxy may be keeping the connection open."
        )
        raise Fault(message, request, METRICS)
    raise Skipped("The metrics don't show whether the stream was aborted, or ended by itself.")


async def _leave_early(subject: Subject, request: SentRequest) -> list[Scrape]:
    """Returns what the metrics showed while the stream ran."""
    async with subject.client.open(request) as response:
        # Leaving a loop over the frames would close the connection too soon.
        stream = frames(response)
        await anext(stream, None)
        return await scrapes(subject.client, _SCRAPES)
