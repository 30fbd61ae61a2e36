"""An `ApiError` as an HTTP response, in the shape that the route's clients expect."""

from msgspec import json
from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Scope

from app.api.http.context import context_of
from app.decoding import UndecodableBody
from app.errors import ApiError, anthropic_error, openai_error

_ANTHROPIC_PATHS = "/v1/messages"
# Some clients give their character set as a Content-Encoding.
_PLAIN_CODINGS = frozenset({b"", b"identity", b"chunked", b"utf-8", b"utf8"})


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


def error_response(scope: Scope, error: ApiError) -> Response:
    """Also notes the error, for the access log."""
    context = context_of(scope)
    # Only now, since a body that a proxy has unpacked may still have the header.
    if isinstance(error, UndecodableBody) and _is_compressed(context.headers):
        message = "A compressed request body is not supported. Send plain JSON, with no Content-Encoding."
        error = ApiError(message, code="unsupported_encoding", status=415)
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


def _is_compressed(headers: dict[bytes, bytes]) -> bool:
    codings = b"%b,%b" % (headers.get(b"content-encoding", b""), headers.get(b"transfer-encoding", b""))
    return not _PLAIN_CODINGS.issuperset(coding.strip() for coding in codings.lower().split(b","))
