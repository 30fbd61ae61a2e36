"""Checks that read `/metrics`: a client's leaving aborts its generation, and the engine did not restart.

Only the metrics show that, and they also count other clients' requests, or may be those of another replica.
So it passes on one more abort than before, fails only if the server was seen to run this request alone, and
is otherwise skipped.
"""

import asyncio
from dataclasses import dataclass
from time import monotonic

from prometheus_client.parser import text_string_to_metric_families

from app.check.checked_model import Subject
from app.check.findings import Fault, Refusal, SentRequest, Skipped
from app.check.http_client import CheckClient, frames

METRICS = SentRequest("/metrics")
_OPEN = "prefrontal_open_sequences"
_RESTARTS = "prefrontal_engine_restarts_total"
_FINISHED = "vllm:request_success_total"
_GENERATED = "vllm:generation_tokens_total"


@dataclass(frozen=True)
class Scrape:
    open_sequences: float
    restarts: float
    aborts: float
    generated_tokens: float


async def scrape(client: CheckClient) -> Scrape:
    unseen = Skipped("This needs the server's /metrics, which this address doesn't serve.")
    try:
        async with client.open(METRICS, retried=()) as response:
            await response.aread()
    except Refusal:
        raise unseen from None
    # The parser is slow, and the page has a thousand lines.
    names = (_OPEN, _RESTARTS, _FINISHED, _GENERATED)
    lines = [line for line in response.text.splitlines() if line.startswith(names)]
    sums: dict[str, float] = {}
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.name != _FINISHED or sample.labels.get("finished_reason") == "abort":
                sums[sample.name] = sums.get(sample.name, 0) + sample.value
    if _OPEN not in sums:
        raise unseen
    return Scrape(sums[_OPEN], sums.get(_RESTARTS, 0), sums.get(_FINISHED, 0), sums.get(_GENERATED, 0))


async def scrapes(client: CheckClient, count: int) -> list[Scrape]:
    return [await scrape(client) for _ in range(count)]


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


# Replicas have counts of their own. With so many scrapes, a low count before and a high one after are
# all but never chance.
_RESTART_SCRAPES = 10


class RestartWatch:
    def __init__(self) -> None:
        self._before: list[float] | None = None

    async def begin(self, subject: Subject) -> None:
        self._before = await _restarts(subject)

    async def check(self, subject: Subject) -> str:
        message = "The engine stopped during the checks. The server's log has the cause."
        if subject.client.met_dead_engine:
            raise Fault(message, subject.client.met_dead_engine[0])
        after = await _restarts(subject)
        if self._before is None:
            raise Skipped("The server's /metrics could not be read before the checks.")
        if min(after) > max(self._before):
            raise Fault(message, METRICS)
        if set(after) != set(self._before):
            raise Skipped("The replicas have different counts of restarts, which hides a new one.")
        return "The engine was not restarted during the checks."


async def _restarts(subject: Subject) -> list[float]:
    return [each.restarts for each in await scrapes(subject.client, _RESTART_SCRAPES)]
