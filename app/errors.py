"""The failures that reach a client or an operator as a message, never as a traceback."""

from app.json_types import JsonObject

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class ApiError(Exception):
    """A request that can't be served. Each protocol writes it in its own error shape."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        status: int = 400,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.status = status
        self.retry_after = retry_after

    @property
    def reason(self) -> str:
        """The error's name in metric labels and the access log. It never holds a client's text."""
        return self.code or "invalid_request"


class CallRefused(ApiError):
    """The engine has failed an operator's call, and lives on. The message is its reason."""

    def __init__(self, message: str) -> None:
        super().__init__(message, code="engine_error", status=500)


def unavailable(message: str, code: str, retry_after: int = 5) -> ApiError:
    return ApiError(message, code=code, status=503, retry_after=retry_after)


def engine_lost() -> ApiError:
    return unavailable("The engine stopped and is being restarted. Try again.", "engine_unavailable")


def shutting_down() -> ApiError:
    return unavailable("The server is shutting down. Try again.", "shutting_down", 1)


def client_left() -> ApiError:
    return ApiError("The client left before it was answered.", code="client_left", status=499)


def internal_error() -> ApiError:
    return ApiError("The server failed while handling this request.", code="internal_error", status=500)


def openai_error(error: ApiError) -> JsonObject:
    """The body, or the event, in which OpenAI's protocols report `error`."""
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _OPENAI_TYPES.get(error.status, usual)
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: ApiError, request_id: str) -> JsonObject:
    """The body, or the event, in which Anthropic's protocol reports `error`."""
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ANTHROPIC_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "message": error.message}, "request_id": request_id}


class StartupError(Exception):
    """The server can't run. The message is the one line that the operator sees."""


def one_line(error: object) -> str:
    """Another library's message, fit for a `StartupError`."""
    return " ".join(str(error).split())
