"""The failures that reach a client or an operator as a message, never as a traceback."""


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
        """For metric labels and the access log. It never holds a client's text."""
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


class StartupError(Exception):
    """The server can't run. The message is the one line that the operator sees."""


def one_line(error: object) -> str:
    """Another library's message, fit for a `StartupError`."""
    return " ".join(str(error).split())
