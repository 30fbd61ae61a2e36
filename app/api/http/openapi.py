"""The OpenAPI description. Routes read their own bodies, so they declare them through `describe`."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from app.api.http.errors import ErrorBody

_REFERENCE = "#/components/schemas/{model}"
_REQUESTS: dict[str, type[BaseModel]] = {}


def describe(
    request: type[BaseModel] | None,
    response: type[BaseModel] | None,
    streams: bool = False,
    error: type[BaseModel] = ErrorBody,
) -> dict[str, Any]:
    """Arguments for a route's decorator. None stands for a body that is absent, or is not JSON."""
    success: dict[str, Any] = {"model": response, "description": "The reply."}
    if streams:
        success["description"] = "The reply or, with `stream`, server-sent events."
        success["content"] = {"text/event-stream": {}}
    arguments = {"response_model": None, "responses": {200: success, **failures(error)}}
    if request is None:
        return arguments
    schema = {"$ref": _REFERENCE.format(model=request.__name__)}
    _REQUESTS[request.__name__] = request
    body = {"required": True, "content": {"application/json": {"schema": schema}}}
    return arguments | {"openapi_extra": {"requestBody": body}}


def failures(error: type[BaseModel] = ErrorBody) -> dict[int | str, dict[str, Any]]:
    return {
        "4XX": {"model": error, "description": "The request is refused."},
        "5XX": {"model": error, "description": "The server can't serve it now."},
    }


def request_models() -> list[type[BaseModel]]:
    """Those of all routes."""
    return list(_REQUESTS.values())


def openapi_schema(app: FastAPI, keyed: bool) -> dict[str, Any]:
    if app.openapi_schema is None:
        schema = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
        models: list[Any] = [(model, "validation") for model in _REQUESTS.values()]
        _, requests = models_json_schema(models, ref_template=_REFERENCE)
        schema["components"]["schemas"] |= requests["$defs"]
        if keyed:
            schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            schema["security"] = [{"key": []}]
        if app.root_path:
            schema["servers"] = [{"url": app.root_path}]
        app.openapi_schema = schema
    return app.openapi_schema
