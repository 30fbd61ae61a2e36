"""As `reply_schemas.py`, for the routes that give numbers and no text: decisions, and a pooling model's."""

from typing import Literal

from pydantic import BaseModel, Field

from app.api.http.reply_schemas import ResponseUsage


class OptionProbability(BaseModel):
    value: str | bool | int = Field(description="A choice's value, or a level's position.")
    label: str | None = Field(None, description="Only for a level.")
    probability: float


class DecisionAnswer(BaseModel):
    type: Literal["predicate", "choice", "score", "refusal"]
    name: str | None
    probability: float | None = Field(None, description="That a predicate holds.")
    choice: str | bool | None = None
    score: float | None = Field(None, description="The mean of the levels' positions, from 0.")
    probabilities: list[OptionProbability] | None = None
    confidence: float | None = Field(None, description="The likeliest label's share of the whole vocabulary.")


class Decision(BaseModel):
    model: str
    answers: list[DecisionAnswer]
    usage: ResponseUsage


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
