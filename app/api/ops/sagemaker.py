"""The two routes that Amazon SageMaker asks of a container."""

from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict

from app.api.chat.route import create_chat_completion
from app.api.completions.route import create_completion
from app.api.http.body import read_body_twice
from app.api.http.context import service_of
from app.api.http.openapi import describe, failures
from app.api.http.routing import direct_router
from app.api.pooling.classify import classify
from app.api.pooling.embeddings import create_embeddings
from app.api.pooling.scoring import rerank, score
from app.engine.engine_request import ModelTask
from app.errors import ApiError

router = direct_router("SageMaker")

_Endpoint = Callable[[Request], Awaitable[Response]]

_PAIRS: dict[str, _Endpoint] = {"query": rerank, **dict.fromkeys(("queries", "text_1", "data_1"), score)}
# For each task of a model: the first of these fields that a body has decides its route.
_ENDPOINTS: dict[ModelTask, dict[str, _Endpoint]] = {
    "generate": {"messages": create_chat_completion, "prompt": create_completion},
    "embed": {"input": create_embeddings, "messages": create_embeddings, **_PAIRS},
    "classify": {"input": classify, "messages": classify, **_PAIRS},
}


class Invocation(BaseModel):
    """The body of any route that the model serves."""

    model_config = ConfigDict(extra="allow")


@router.get("/ping", response_class=Response, responses=failures())
@router.post("/ping", response_class=Response, responses=failures())
async def ping(request: Request) -> Response:
    """200 only while the model can serve, like /ready."""
    service_of(request).check_ready()
    return Response()


@router.post("/invocations", **describe(Invocation, Invocation, streams=True))
async def invocations(request: Request) -> Response:
    """Goes to the route that the body's fields call for."""
    body, again = await read_body_twice(request, Invocation)
    fields = body.model_extra or {}
    _, engine = service_of(request).serving()
    endpoints = _ENDPOINTS[engine.model_task]
    for name, endpoint in endpoints.items():
        if fields.get(name) is not None:
            return await endpoint(again)
    raise ApiError(f"The body must have one of: {', '.join(endpoints)}.")
