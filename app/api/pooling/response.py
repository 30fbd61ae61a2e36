"""The response that every pooling route returns: it runs a batch, and writes its vectors."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.api.http.context import context_of, service_of
from app.api.http.frame_writers import watching_client
from app.api.pooling.pooling_request import PoolingRequest
from app.api.replies.adjusted import adjusted_headers
from app.api.replies.content_log import note_admitted_batch
from app.engine.engine_request import Vector
from app.json_types import JsonObject
from app.metrics import ADJUSTMENTS
from app.pooling.batch import BatchView, admit
from app.pooling.pooling_prompts import PoolingTask
from app.work import in_thread

# A reply that is made from more numbers than this is written in a thread.
_INLINE_NUMBERS = 2**13


@dataclass(frozen=True, slots=True)
class Pooled:
    """All that a reply is written from."""

    vectors: list[Vector]
    batch: BatchView
    request_id: str

    def envelope(self, id_prefix: str, data: list[JsonObject]) -> JsonObject:
        tokens = self.batch.usage.prompt_tokens
        return {
            "id": f"{id_prefix}-{self.request_id}",
            "object": "list",
            "created": int(time.time()),
            "model": self.batch.model_name,
            "data": data,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }


class PoolingResponse(Response):
    """Raises `ApiError` for whatever fails, since nothing is sent until every vector has come."""

    def __init__(
        self, request: Request, body: PoolingRequest, task: PoolingTask, write: Callable[[Pooled], Response]
    ) -> None:
        # `Response.__init__` would render a body and headers, and neither is known yet.
        self.background = None
        self._service = service_of(request)
        self._request_id = body.request_id
        self._task = task
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        batch = admit(self._service, self._task, context.caller)
        try:
            note_admitted_batch(context, batch, self._task, self._service.settings)
            with watching_client(scope, batch.close):
                await batch.plan()
                context.release_body()
                vectors = await batch.run(self._service.recovery.quarantine)
        finally:
            batch.close()
            if batch.is_submitted:
                context.batch = batch.view
        if vectors is None:
            return
        pooled = Pooled(vectors, batch.view, self._request_id or context.caller.request_id)
        if len(vectors) * vectors[0].size > _INLINE_NUMBERS:
            response = await in_thread(self._write, pooled)
        else:
            response = self._write(pooled)
        for field in batch.view.adjusted:
            ADJUSTMENTS.labels(field).inc()
        response.headers.update(adjusted_headers(batch.view.adjusted))
        await response(scope, receive, send)
