"""The server that is checked, and a request to it as a curl line."""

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
