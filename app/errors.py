"""The failures that reach a client or an operator as a message, never as a traceback."""

from app.json_types import JsonObject

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
CONTEXT_OVERFLOW = "context_length_exceeded"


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


class ContextOverflow(ApiError):
    """The prompt leaves the reply no room in the context.

    Agents know this by their own vendor's words, and then shorten their history. So `param`, which says what
    route it is, decides the message. `size` is how long the prompt is known to be, as in "9000 tokens or
    more", and `tokens` is the number in that, if it counts tokens.
    """

    def __init__(self, size: str, tokens: int, max_model_len: int, param: str) -> None:
        limit = f"This model's maximum context length is {max_model_len} tokens"
        if param == "input":
            message = (
                "Your input exceeds the context window of this model. Please adjust your input and try "
                f"again. {limit}, and the input has {size}."
            )
        elif param == "messages":
            message = (
                f"{limit}. However, your messages resulted in {size}. "
                "Please reduce the length of the messages."
            )
        else:
            message = f"{limit}. However, your prompt has {size}. Please reduce your prompt."
        super().__init__(message, param=param, code=CONTEXT_OVERFLOW)
        self.tokens = tokens or max_model_len + 1
        # A prompt that just fills the context is too long as well.
        self.max_tokens = min(max_model_len, self.tokens - 1)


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
    message = error.message
    if isinstance(error, ContextOverflow):  # Claude Code reads from the numbers how much must go.
        message = f"prompt is too long: {error.tokens} tokens > {error.max_tokens} maximum"
    elif error.code == CONTEXT_OVERFLOW:
        message = f"prompt is too long. {message}"
    fields: JsonObject = {"type": kind, "message": message}
    if error.param == "thread":  # The SDK's tool runner asks for one, and at this code goes on without.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields, "request_id": request_id}


class StartupError(Exception):
    """The server can't run. The message is the one line that the operator sees."""


def one_line(error: object) -> str:
    """Another library's message, fit for a `StartupError`."""
    return " ".join(str(error).split())
