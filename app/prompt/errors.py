"""Why a prompt was not made."""


class PromptError(Exception):
    """The input can't become a prompt. `param` names the request field at fault."""

    code: str | None = None

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class PromptTooLong(PromptError):
    """`size` is how long it is known to be, as in "9000000 characters"."""

    code: str | None = "context_length_exceeded"

    def __init__(self, size: str) -> None:
        super().__init__(f"The prompt is too long: it has {size}.")
        self.size = size


class TooMuchWork(Exception):
    """The prompt needs more rendering, tokenizing or fitting of tools than the event loop has time for."""
