"""`/classify`, in vLLM's shape."""

from fastapi import Request, Response

from app.api.http.body import read_body, work_on_body
from app.api.http.openapi import describe
from app.api.http.reply_schemas import ClassificationList
from app.api.http.routing import direct_router
from app.api.pooling.pooling_request import InputRequest
from app.api.pooling.response import Pooled, PoolingResponse
from app.api.replies.large_json import LargeJsonResponse
from app.json_types import JsonObject
from app.pooling.pooling_prompts import PoolingTask

router = direct_router("Pooling")


class ClassifyRequest(InputRequest):
    def task(self) -> PoolingTask:
        return self.input_task("/classify")


def _reply(pooled: Pooled) -> Response:
    labels = dict(enumerate(pooled.batch.labels))
    data: list[JsonObject] = [
        {
            "index": index,
            "label": labels.get(int(vector.argmax())),
            "probs": vector,
            "num_classes": len(vector),
        }
        for index, vector in enumerate(pooled.vectors)
    ]
    return LargeJsonResponse(pooled.envelope("classify", data))


@router.post("/classify", **describe(ClassifyRequest, ClassificationList))
async def classify(request: Request) -> Response:
    """The likeliest label for each input, and the probability of every label."""
    body = await read_body(request, ClassifyRequest)
    return PoolingResponse(request, body, await work_on_body(request, body.task), _reply)
