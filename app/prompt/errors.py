"""Why a prompt was not made."""


class PromptError(Exception):
    """The input can't become a prompt. `param` names the request field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class TooMuchWork(Exception):
    """The prompt needs more new text tokenized, or more new tools fitted, than the caller has time for."""
