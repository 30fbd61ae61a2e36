"""Refusals as HTTP responses."""

from typing import Any

from msgspec import json
from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Scope

from app.api.exchange import exchange_of
from app.errors import Refusal

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_ANTHROPIC_PATHS = "/v1/messages"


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


def anthropic_error(refusal: Refusal, request_id: str) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(
        refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error"
    )
    return {"type": "error", "error": {"type": kind, "message": refusal.message}, "request_id": request_id}


def error_response(scope: Scope, refusal: Refusal) -> Response:
    exchange = exchange_of(scope)
    exchange.refusal = refusal
    headers = {"retry-after": str(refusal.retry_after)} if refusal.retry_after else {}
    if refusal.status == 401:
        headers["www-authenticate"] = "Bearer"
    if exchange.path.startswith(_ANTHROPIC_PATHS):
        body = anthropic_error(refusal, exchange.caller.request_id)
    else:
        body = openai_error(refusal)
    return Response(json.encode(body), refusal.status, headers, "application/json")
