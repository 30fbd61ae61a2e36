"""The two routes that Amazon SageMaker asks of a container."""

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict

from app.api.fields.reading import read_json
from app.api.http.context import context_of, receive_body, service_of
from app.api.http.openapi import describe, failures
from app.api.http.routing import direct_router
from app.api.routes.model_routes import respond
from app.engine.engine_request import ModelTask
from app.errors import ApiError

router = direct_router("SageMaker")


_PAIRS: dict[str, str] = {"query": "/rerank", **dict.fromkeys(("queries", "text_1", "data_1"), "/score")}
# For each task of a model: the first of these fields that a body has decides its route.
_ENDPOINTS: dict[ModelTask, dict[str, str]] = {
    "generate": {"messages": "/v1/chat/completions", "prompt": "/v1/completions"},
    "embed": {"input": "/v1/embeddings", "messages": "/v1/embeddings", **_PAIRS},
    "classify": {"input": "/classify", "messages": "/classify", **_PAIRS},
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
    data = await receive_body(request)
    body = await read_json(data, Invocation, context_of(request.scope).caller, service_of(request).settings)
    fields = body.model_extra or {}
    _, engine = service_of(request).serving()
    endpoints = _ENDPOINTS[engine.model_task]
    for name, path in endpoints.items():
        if fields.get(name) is not None:
            return await respond(request, path, data)
    raise ApiError(f"The body must have one of: {', '.join(endpoints)}.")
