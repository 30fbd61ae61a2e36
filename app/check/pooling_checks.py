"""Checks of a pooling model's routes. Those that the server says the model can't serve are skipped."""

import math
import struct

from msgspec import Struct

from app.check.checked_model import CheckedModel, PoorAnswer
from app.check.http_client import Fault, SentRequest
from app.check.text_checks import all_at_once

_QUERY = "What is the capital of France?"
# They differ in length, so that a batch pads some. The one that fits the query is not the first.
_DOCUMENTS = [
    "I hated this dull film.",
    "Paris is the capital of France, and its largest city.",
    "What a wonderful cake! Whisk three eggs with sugar, fold in the flour, and bake it for half an hour.",
]
_BEST = 1
# How far rounding may move a result between batches, as a share of its size.
_ROUNDING = 0.1
_BURST = 16


class _Numbers(Struct):
    """A member of `data` or `results`, on any of the routes. JSON's base64 is read as bytes."""

    index: int
    embedding: list[float] | bytes = []
    probs: list[float] = []
    score: float | None = None
    relevance_score: float | None = None

    @property
    def numbers(self) -> list[float]:
        if isinstance(self.embedding, bytes):
            return list(struct.unpack_from(f"<{len(self.embedding) // 4}f", self.embedding))
        scores = [each for each in (self.score, self.relevance_score) if each is not None]
        return self.embedding or self.probs or scores


class _Outputs(Struct):
    data: list[_Numbers] = []
    results: list[_Numbers] = []


async def embeddings(model: CheckedModel) -> str:
    """Check that a text has the same embedding in a batch, alone and in base64."""
    batch = model.request("/v1/embeddings", input=_DOCUMENTS)
    vectors = await _vectors(model, batch, len(_DOCUMENTS))
    for document, vector in zip(_DOCUMENTS, vectors, strict=True):
        alone = model.request("/v1/embeddings", input=document, encoding_format="base64")
        if not _are_close(vector, (await _vectors(model, alone, 1))[0]):
            raise Fault("A text has one embedding in a batch, and another alone in base64.", batch, alone)
    if vectors[0] == vectors[1]:
        raise Fault("Different texts have the same embedding.", batch)
    return f"Embeddings of {len(vectors[0])} numbers are the same in a batch, alone and in base64."


async def classify(model: CheckedModel) -> str:
    """Check that a text is classified the same in a batch and alone."""
    batch = model.request("/classify", input=_DOCUMENTS)
    vectors = await _vectors(model, batch, len(_DOCUMENTS))
    for document, vector in zip(_DOCUMENTS, vectors, strict=True):
        alone = model.request("/classify", input=document)
        if not _are_close(vector, (await _vectors(model, alone, 1))[0]):
            raise Fault("A text has one result in a batch, and another alone.", batch, alone)
    return "Each text is classified the same in a batch and alone."


async def rerank(model: CheckedModel) -> str:
    """Check that `/rerank` orders documents by the scores that `/score` gives."""
    scoring = model.request("/score", queries=_QUERY, documents=_DOCUMENTS)
    scores = await _vectors(model, scoring, len(_DOCUMENTS))
    ranking = model.request("/rerank", query=_QUERY, documents=_DOCUMENTS)
    ranked = await _members(model, ranking, len(_DOCUMENTS))
    relevances = [each.numbers for each in ranked]
    if relevances != sorted(relevances, reverse=True):
        raise Fault("The documents are not in the order of their scores.", ranking)
    if not all(_are_close(each.numbers, scores[each.index]) for each in ranked):
        raise Fault("/score and /rerank give a document different scores.", scoring, ranking)
    if ranked[0].index != _BEST:
        raise PoorAnswer(f"For {_QUERY!r}, the model puts {_DOCUMENTS[ranked[0].index]!r} first.")
    return "/score and /rerank agree, and the fitting document comes first."


async def burst(model: CheckedModel) -> str:
    """Check that many requests at once each get what they get alone."""
    path = "/v1/embeddings" if "embed" in model.card.tasks else "/classify"
    requests = [model.request(path, input=document) for document in _DOCUMENTS]
    alone = [(await _vectors(model, request, 1))[0] for request in requests]
    picks = [at % len(requests) for at in range(_BURST)]
    together = await all_at_once(_vectors(model, requests[pick], 1) for pick in picks)
    for pick, (vector,) in zip(picks, together, strict=True):
        if not _are_close(vector, alone[pick]):
            raise Fault(f"A text has one result alone, and another among {_BURST} requests.", requests[pick])
    return f"{_BURST} requests at once each get what they get alone."


async def _members(model: CheckedModel, request: SentRequest, count: int) -> list[_Numbers]:
    reply = await model.client.fetch(request, _Outputs)
    members = reply.data or reply.results
    indices = [each.index for each in members]
    if sorted(indices) != list(range(count)):
        raise Fault(f"{count} inputs got results with the indices {indices}.", request)
    for each in members:
        if not each.numbers or not all(map(math.isfinite, each.numbers)):
            raise Fault("A result is empty, or has a value that is not a number.", request)
    return members


async def _vectors(model: CheckedModel, request: SentRequest, count: int) -> list[list[float]]:
    members = await _members(model, request, count)
    return [each.numbers for each in sorted(members, key=lambda each: each.index)]


def _are_close(one: list[float], other: list[float]) -> bool:
    """Whether two results differ only by rounding. A score near 0 is allowed that of a larger one."""
    size = max(math.hypot(*one), 0.5)
    return len(one) == len(other) and math.dist(one, other) <= _ROUNDING * size
