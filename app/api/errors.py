"""Refusals as HTTP responses."""

from collections.abc import Callable
from typing import Any

from msgspec import json
from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Scope

from app.api.exchange import exchange_of
from app.errors import Refusal

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


def openai_error(refusal: Refusal) -> dict[str, Any]:
    kind = _TYPES.get(refusal.status, "server_error" if refusal.status >= 500 else "invalid_request_error")
    return {"error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.code}}


# Protocols with an error shape of their own, by the prefix of their paths.
ERROR_SHAPES: dict[str, Callable[[Refusal], dict[str, Any]]] = {}


def error_response(scope: Scope, refusal: Refusal) -> Response:
    exchange = exchange_of(scope)
    exchange.refusal = refusal
    shapes = (shape for prefix, shape in ERROR_SHAPES.items() if exchange.path.startswith(prefix))
    headers = {"retry-after": str(refusal.retry_after)} if refusal.retry_after else {}
    if refusal.status == 401:
        headers["www-authenticate"] = "Bearer"
    body = json.encode(next(shapes, openai_error)(refusal))
    return Response(body, refusal.status, headers, "application/json")
