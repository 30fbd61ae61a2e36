"""The requests that a check sends, and the ways in which it ends other than by passing."""

import json
import shlex
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class SentRequest:
    """A POST if it has a body, and otherwise a GET."""

    path: str
    body: dict[str, Any] | None = None


@dataclass(frozen=True)
class Credential:
    secret: str = field(repr=False)
    # The variable that stands for it in curl lines.
    variable: str
    # Whether that variable holds it already. If not, the operator is told to set it.
    is_exported: bool


@dataclass(frozen=True)
class Target:
    # Without `/v1` or a trailing slash.
    url: str
    credential: Credential | None = None
    # The flags for TLS, which curl has under the same names.
    tls_flags: tuple[str, ...] = ()

    def curl(self, request: SentRequest) -> str:
        line = shlex.join(["curl", "-sS", *self.tls_flags, self.url + request.path])
        if self.credential:
            line += f' -H "Authorization: Bearer ${self.credential.variable}"'
        if request.body is not None:
            line += " " + shlex.join(["-H", "Content-Type: application/json", "-d", json.dumps(request.body)])
        return line

    def without_secret(self, text: str) -> str:
        """A proxy may quote the key that it refuses."""
        if self.credential is None:
            return text
        return text.replace(self.credential.secret, "[key]")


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
