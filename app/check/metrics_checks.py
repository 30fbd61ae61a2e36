"""Checks that read `/metrics`: a client's leaving aborts its generation, and the engine did not restart.

The metrics also count other clients' requests, and may be those of another replica. So `disconnect` passes
on one more abort than before, fails only if the server was seen to run its request alone, and is otherwise
skipped.
"""

import asyncio
from dataclasses import dataclass
from time import monotonic

from prometheus_client.parser import text_string_to_metric_families

from app.check.checked_model import CheckedModel
from app.check.http_client import CheckClient, Fault, Refusal, SentRequest, Skipped, frames

_METRICS = SentRequest("/metrics")
_OPEN = "prefrontal_open_sequences"
_RESTARTS = "prefrontal_engine_restarts_total"
_FINISHED = "vllm:request_success_total"
_GENERATED = "vllm:generation_tokens_total"

_TOKENS = 1024
_SCRAPES = 4
_GRACE_SECONDS = 10.0
_POLL_SECONDS = 0.2

# Replicas have counts of their own. With so many scrapes, a low count before and a high one after are
# all but never chance.
_RESTART_SCRAPES = 10


@dataclass(frozen=True)
class _Scrape:
    """What one reading of `/metrics` shows."""

    open_sequences: float
    restarts: float
    aborts: float
    generated_tokens: float


async def disconnect(model: CheckedModel) -> str:
    """Check that the server aborts a stream whose client has left."""
    request = await model.question("Count to a thousand.", _TOKENS, ignore_eos=True, stream=True)
    before = await _scrapes(model.client, _SCRAPES)
    during = await _leave_early(model, request)
    aborts = {each.aborts for each in before}
    deadline = monotonic() + _GRACE_SECONDS
    after: list[_Scrape] = []
    while len(after) < _SCRAPES or monotonic() < deadline:
        after.append(await _scrape(model.client))
        if after[-1].aborts - 1 in aborts and after[-1].aborts not in aborts:
            await model.ask("Say hello.", 1)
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
        raise Fault(message, request, _METRICS)
    raise Skipped("The metrics don't show whether the stream was aborted, or ended by itself.")


async def _leave_early(model: CheckedModel, request: SentRequest) -> list[_Scrape]:
    """Open a stream and close it after its first event. Returns what the metrics showed while it ran."""
    async with model.client.open(request) as response:
        # Leaving a loop over the frames would close the connection too soon.
        stream = frames(response)
        await anext(stream, None)
        return await _scrapes(model.client, _SCRAPES)


class RestartWatch:
    """Checks that the engine doesn't restart between `begin` and `check`."""

    def __init__(self) -> None:
        self._before: list[float] | None = None

    async def begin(self, model: CheckedModel) -> None:
        self._before = await _restarts(model)

    async def check(self, model: CheckedModel) -> str:
        message = "The engine stopped during the checks. The server's log has the cause."
        if model.client.met_dead_engine:
            raise Fault(message, model.client.met_dead_engine[0])
        after = await _restarts(model)
        if self._before is None:
            raise Skipped("The server's /metrics could not be read before the checks.")
        if min(after) > max(self._before):
            raise Fault(message, _METRICS)
        if set(after) != set(self._before):
            raise Skipped("The replicas have different counts of restarts, which hides a new one.")
        return "The engine was not restarted during the checks."


async def _restarts(model: CheckedModel) -> list[float]:
    return [each.restarts for each in await _scrapes(model.client, _RESTART_SCRAPES)]


async def _scrape(client: CheckClient) -> _Scrape:
    unseen = Skipped("This needs the server's /metrics, which this address doesn't serve.")
    try:
        async with client.open(_METRICS, retried=()) as response:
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
    return _Scrape(sums[_OPEN], sums.get(_RESTARTS, 0), sums.get(_FINISHED, 0), sums.get(_GENERATED, 0))


async def _scrapes(client: CheckClient, count: int) -> list[_Scrape]:
    return [await _scrape(client) for _ in range(count)]
