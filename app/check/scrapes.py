"""Reads a few numbers from `/metrics`. Behind a balancer, each scrape may come from another replica."""

from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from app.check.client import CheckClient
from app.check.findings import Refusal, Skipped
from app.check.target import SentRequest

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
