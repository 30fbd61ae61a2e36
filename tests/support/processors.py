"""Processors as an operator would write them."""

import torch

from app.processors import Arguments, batched, per_request

SPECS = [f"{name}={__name__}:{name}" for name in ("say", "fill", "record", "explode", "record_batch")]
FAILURE_TOKEN = 190
seen = []


class Script(Arguments):
    ids: list[int]


class Fill(Arguments):
    value: str


@per_request(Script)
def say(row):
    """Raises once the script has run out."""
    row.logits[row.args.ids[len(row.output_ids)]] = torch.inf


@per_request(Arguments)
def show_seed(row):
    """Writes one token over and over, which the seed picks."""
    row.logits[1000 + row.seed % 40_000] = torch.inf


@per_request(Fill)
def fill(row):
    row.logits.fill_(float(row.args.value))


@per_request(Arguments)
def record(row):
    seen.append((row.request_id, list(row.prompt_ids), list(row.output_ids)))


@batched(Arguments)
def explode(batch):
    raise RuntimeError("a user's secret")


@batched(Arguments)
def record_batch(batch):
    assert not batch.logits.isnan().any()
    columns = batch.request_ids, batch.last_tokens(4).tolist(), batch.output_lengths.tolist()
    seen.append(list(zip(*columns, strict=True)))
    batch.logits.add_(torch.arange(len(batch.logits))[:, None] + 1)
