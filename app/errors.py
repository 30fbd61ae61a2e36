"""The failures that reach a client or an operator as a message, never as a traceback."""


class Refusal(Exception):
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


def unavailable(message: str, code: str, retry_after: int = 5) -> Refusal:
    return Refusal(message, code=code, status=503, retry_after=retry_after)


def internal_error() -> Refusal:
    return Refusal("The server failed while handling this request.", code="internal_error", status=500)


class StartupError(Exception):
    """The server can't run. The message is the one line that the operator sees."""
