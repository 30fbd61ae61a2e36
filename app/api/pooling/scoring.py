"""`/score` in vLLM's shapes, and `/rerank` in the shape that vLLM, Cohere and Jina share."""

from functools import partial
from typing import ClassVar

from fastapi import Request, Response
from pydantic import Field

from app.api.fields.request_body import Unsupported
from app.api.http.body import read_body, work_on_body
from app.api.http.openapi import describe
from app.api.http.reply_schemas import Ranking, ScoreList
from app.api.http.routing import direct_router
from app.api.pooling.pooling_request import PairRequest, PairText, PairTexts
from app.api.pooling.response import Pooled, PoolingResponse
from app.api.replies.large_json import LargeJsonResponse
from app.errors import ApiError
from app.json_types import JsonObject
from app.pooling.pooling_prompts import PoolingTask
from app.pooling.scores import scores_of

router = direct_router("Pooling")

_SPELLINGS = [("queries", "documents"), ("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2")]


class ScoreRequest(PairRequest):
    """Takes `queries` and `documents`, under these names or under one of the other pairs of names."""

    queries: PairTexts | None = None
    documents: PairTexts | None = None
    items: PairTexts | None = None
    data_1: PairTexts | None = None
    data_2: PairTexts | None = None
    text_1: PairTexts | None = None
    text_2: PairTexts | None = None

    def task(self) -> PoolingTask:
        given = {name for names in _SPELLINGS for name in names if getattr(self, name) is not None}
        for names in _SPELLINGS:
            if given == set(names):
                return self.pair_task(*names)
        choices = ", or ".join(" and ".join(names) for names in _SPELLINGS)
        raise ApiError(f"Give {choices}.", param="queries")


class RerankRequest(PairRequest):
    unsupported: ClassVar[dict[str, Unsupported]] = {
        **PairRequest.unsupported,
        "rank_fields": Unsupported("Send the text of each document.", harmless=[[], ["text"]]),
        "max_chunks_per_doc": Unsupported("Use max_tokens_per_doc.", harmless=[1]),
    }

    query: PairText
    documents: PairTexts
    top_n: int = Field(0, ge=0, description="0 returns all.")
    return_documents: bool = True

    def task(self) -> PoolingTask:
        return self.pair_task("query", "documents")


def _scores_reply(task: PoolingTask, pooled: Pooled) -> Response:
    scores = scores_of(pooled.vectors, len(task.inputs))
    data: list[JsonObject] = [
        {"index": index, "object": "score", "score": score} for index, score in enumerate(scores)
    ]
    return LargeJsonResponse(pooled.envelope("score", data))


def _ranking_reply(body: RerankRequest, task: PoolingTask, pooled: Pooled) -> Response:
    scores = scores_of(pooled.vectors, len(task.inputs))
    best_first = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    results = []
    for index in best_first[: body.top_n or None]:
        result: JsonObject = {"index": index, "relevance_score": scores[index]}
        if body.return_documents:
            result["document"] = {"text": task.inputs[index].content, "multi_modal": None}
        results.append(result)
    tokens = pooled.batch.usage.prompt_tokens
    return LargeJsonResponse(
        {
            "id": f"score-{pooled.request_id}",
            "model": pooled.batch.model_name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "results": results,
        }
    )


@router.post("/v1/score", **describe(ScoreRequest, ScoreList))
@router.post("/score", **describe(ScoreRequest, ScoreList))
async def score(request: Request) -> Response:
    """How well each document fits its query: a cross-encoder's score, or the cosine of two embeddings."""
    body = await read_body(request, ScoreRequest)
    task = await work_on_body(request, body.task)
    return PoolingResponse(request, body, task, partial(_scores_reply, task))


@router.post("/v2/rerank", **describe(RerankRequest, Ranking))
@router.post("/v1/rerank", **describe(RerankRequest, Ranking))
@router.post("/rerank", **describe(RerankRequest, Ranking))
async def rerank(request: Request) -> Response:
    """The documents in the order of their scores for one query, the best first."""
    body = await read_body(request, RerankRequest)
    task = await work_on_body(request, body.task)
    return PoolingResponse(request, body, task, partial(_ranking_reply, body, task))
