"""The ways in which a check ends, other than by passing. The message says why, as a sentence."""

from app.check.target import SentRequest


class Fault(Exception):
    """The server broke a promise, in its replies to these requests."""

    def __init__(self, message: str, *requests: SentRequest) -> None:
        super().__init__(message)
        self.requests = requests


class Refusal(Fault):
    """An error status, for a request that should have been served."""

    def __init__(self, message: str, request: SentRequest, status: int, param: str | None) -> None:
        super().__init__(message, request)
        self.status = status
        self.param = param


class BrokenConnection(Fault):
    """The server, or something on the way to it, hung up before the reply was whole."""


class NoService(Fault):
    """The server can't be reached, stays unavailable or doesn't answer. Further checks would only wait."""


class PoorAnswer(Exception):
    """The server kept its promises, but the model didn't do as it was asked."""


class Skipped(Exception):
    """The promise can't be tried on this model or this server."""


class CannotCheck(Exception):
    """No check can begin. The message is the one line that the operator sees."""


def quoted(text: str, longest: int = 80) -> str:
    """A model's text, for use in a message."""
    if len(text) > longest:
        text = text[:longest] + "..."
    return repr(text)
