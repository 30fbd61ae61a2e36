"""The replies, for the OpenAPI description. They are written without these models."""

from typing import Literal

from pydantic import BaseModel


class PoolingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class _Listing(BaseModel):
    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: PoolingUsage


class Embedding(BaseModel):
    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class EmbeddingList(_Listing):
    data: list[Embedding]


class Classification(BaseModel):
    index: int
    label: str | None
    probs: list[float]
    num_classes: int


class ClassificationList(_Listing):
    data: list[Classification]


class PairScore(BaseModel):
    index: int
    object: Literal["score"]
    score: float


class ScoreList(_Listing):
    data: list[PairScore]


class RankedDocument(BaseModel):
    text: str


class RerankResult(BaseModel):
    index: int
    document: RankedDocument | None = None
    relevance_score: float


class Ranking(BaseModel):
    id: str
    model: str
    usage: PoolingUsage
    results: list[RerankResult]
