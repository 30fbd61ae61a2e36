"""The HTTP client of `prefrontal check`, and the exceptions with which a request can end a check.

It waits where the server asks for that. A `Fault` fails the check, and carries the requests that show it.
"""

import asyncio
import json
import shlex
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, TypeVar

import httpx
import msgspec

_Decoded = TypeVar("_Decoded")
_Statuses = tuple[int, ...]

# A request that gets one of these is sent again, after its Retry-After.
_BUSY = (429, 503)


@dataclass(frozen=True)
class SentRequest:
    """A request to the server: a POST if it has a body, and otherwise a GET."""

    path: str
    body: dict[str, Any] | None = None


@dataclass(frozen=True)
class Credential:
    """The API key that is sent, and how curl lines refer to it without showing it."""

    secret: str = field(repr=False)
    # The variable that stands for it in curl lines.
    variable: str
    # Whether that variable holds it already. If not, the operator is told to set it.
    is_exported: bool


@dataclass(frozen=True)
class Target:
    """The server under check, and how it is reached."""

    # Without `/v1` or a trailing slash.
    url: str
    credential: Credential | None = None
    # The flags for TLS, which curl has under the same names.
    tls_flags: tuple[str, ...] = ()

    def curl(self, request: SentRequest) -> str:
        """A command line that sends the same request."""
        line = shlex.join(["curl", "-sS", *self.tls_flags, self.url + request.path])
        if self.credential:
            line += f' -H "Authorization: Bearer ${self.credential.variable}"'
        if request.body is not None:
            line += " " + shlex.join(["-H", "Content-Type: application/json", "-d", json.dumps(request.body)])
        return line

    def without_secret(self, text: str) -> str:
        """The text with the key blanked out, since a proxy may quote the key that it refuses."""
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


class Skipped(Exception):
    """The promise can't be tried on this model or this server."""


class _Error(msgspec.Struct):
    message: str
    param: str | None = None
    code: str | int | None = None


class _ErrorReply(msgspec.Struct):
    error: _Error


class CheckClient:
    """Sends requests, each on a connection of its own, so that a balancer spreads them over its replicas."""

    def __init__(
        self, target: Target, tls: ssl.SSLContext, timeout: float, on_wait: Callable[[str], None]
    ) -> None:
        self.target = target
        # The requests that were told that the engine had stopped. They were sent again.
        self.met_dead_engine: list[SentRequest] = []
        self._timeout = timeout
        self._on_wait = on_wait
        headers = {b"user-agent": b"prefrontal-check"}
        if target.credential:
            headers[b"authorization"] = f"Bearer {target.credential.secret}".encode()
        self._http = httpx.AsyncClient(
            headers=headers,
            verify=tls,
            timeout=httpx.Timeout(None, connect=10),
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def fetch(
        self, request: SentRequest, reply_type: type[_Decoded], retried: _Statuses = _BUSY
    ) -> _Decoded:
        """Send a request, and decode its JSON reply."""
        async with self.open(request, retried) as response:
            return decoded(await response.aread(), reply_type, request)

    @asynccontextmanager
    async def open(self, request: SentRequest, retried: _Statuses = _BUSY) -> AsyncIterator[httpx.Response]:
        """A response with the status 200, whose body has not been read. The timeout covers reading it."""
        try:
            response = await self._accepted(request, retried)
            async with aclosing(response), asyncio.timeout(self._timeout):
                yield response
        except TimeoutError:
            message = f"No whole reply came in {self._timeout:g} s. A slow server needs a higher --timeout."
            raise NoService(message, request) from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise NoService(f"No connection: {_cause(error)}.", request) from None
        except (httpx.RequestError, ssl.SSLError) as error:
            raise BrokenConnection(f"The connection broke: {_cause(error)}.", request) from None

    async def _accepted(self, request: SentRequest, retried: _Statuses) -> httpx.Response:
        method = "GET" if request.body is None else "POST"
        prepared = self._http.build_request(method, self.target.url + request.path, json=request.body)
        deadline = monotonic() + self._timeout
        while True:
            async with asyncio.timeout(self._timeout):
                response = await self._http.send(prepared, stream=True)
                if response.status_code == 200:
                    return response
                await response.aread()
            error = self._error_of(response)
            message = f"{request.path} answered {response.status_code}: {error.message}"
            if error.code in ("context_length_exceeded", "unsupported_route"):
                raise Skipped(error.message)
            if response.status_code not in retried:
                raise Refusal(message, request, response.status_code, error.param)
            if error.code == "engine_unavailable":
                self.met_dead_engine.append(request)
            await self._wait_to_retry(response, request, message, deadline)

    async def _wait_to_retry(
        self, response: httpx.Response, request: SentRequest, message: str, deadline: float
    ) -> None:
        retry_after = response.headers.get("retry-after", "")
        if not retry_after:
            raise Fault(f"{message} It had no Retry-After.", request)
        seconds = int(retry_after) if retry_after.isdecimal() else 1  # A proxy may give a date.
        if monotonic() + seconds > deadline:
            message = f"{message} Waiting longer would pass --timeout."
            if response.status_code == 429:
                raise Skipped(message)
            raise NoService(message, request)
        self._on_wait(f"waiting, as a {response.status_code} asks")
        await asyncio.sleep(seconds)

    def _error_of(self, response: httpx.Response) -> _Error:
        if response.has_redirect_location:
            return _Error(f"It redirects to {response.headers['location']}")
        try:
            error = msgspec.json.decode(response.content, type=_ErrorReply).error
        except ValueError:
            return _Error(quoted(" ".join(self.target.without_secret(response.text).split())))
        error.message = self.target.without_secret(error.message)[:500]
        return error


def decoded(text: bytes | str, reply_type: type[_Decoded], request: SentRequest) -> _Decoded:
    """Decode the JSON that `request` got. JSON of another form is a `Fault`."""
    try:
        return msgspec.json.decode(text, type=reply_type)
    except ValueError as error:
        raise Fault(f"The reply from {request.path} has the wrong form: {error}.", request) from None


async def frames(response: httpx.Response) -> AsyncIterator[str]:
    """The data of each server-sent event."""
    async for line in response.aiter_lines():
        if line.startswith("data:"):
            yield line.removeprefix("data:").strip()


def _cause(error: BaseException) -> str:
    """Why a connection failed, in words. httpx wraps the system's error in several that say less."""
    while inner := error.__cause__ or error.__context__:
        if isinstance(error, ssl.SSLError):
            break
        error = inner
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"{error.verify_message.rstrip('.')}. Give --cacert for a private authority"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason or error}). If the server has no TLS, begin the URL with http://"
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens there"
    if isinstance(error, TimeoutError | asyncio.CancelledError):
        return "the host doesn't answer"
    return str(error).rstrip(".") or type(error).__name__


def quoted(text: str, max_length: int = 80) -> str:
    """A model's or a server's text, shortened and in quotes, for use in a message."""
    if len(text) > max_length:
        text = text[:max_length] + "..."
    return repr(text)
