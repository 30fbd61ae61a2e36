"""An `ApiError` as an HTTP response, in the shape that the route's clients expect."""

from msgspec import json
from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Scope

from app.api.http.context import context_of
from app.errors import ApiError
from app.json_types import JsonObject

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_ANTHROPIC_PATHS = "/v1/messages"


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


def openai_error(error: ApiError) -> JsonObject:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _OPENAI_TYPES.get(error.status, usual)
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: ApiError, request_id: str) -> JsonObject:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ANTHROPIC_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "message": error.message}, "request_id": request_id}


def error_response(scope: Scope, error: ApiError) -> Response:
    """Also notes the error, for the access log."""
    context = context_of(scope)
    context.error = error
    headers = {}
    if error.retry_after:
        headers["retry-after"] = str(error.retry_after)
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    if error.status == 415:
        headers["accept-encoding"] = "identity"
    if context.path.startswith(_ANTHROPIC_PATHS):
        body = anthropic_error(error, context.caller.request_id)
    else:
        body = openai_error(error)
    return Response(json.encode(body), error.status, headers, "application/json")
