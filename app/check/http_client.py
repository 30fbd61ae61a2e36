"""Sends requests, waits where the server asks for that, and makes a finding of each failure."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from time import monotonic
from typing import TypeVar

import httpx
import msgspec

from app.check.findings import (
    BrokenConnection,
    Fault,
    NoService,
    Refusal,
    SentRequest,
    Skipped,
    Target,
    quoted,
)

Shape = TypeVar("Shape")
Statuses = tuple[int, ...]

# A request that gets one of these is sent again, after its Retry-After.
_BUSY = (429, 503)


class _Objection(msgspec.Struct):
    message: str
    param: str | None = None
    code: str | int | None = None


class _ErrorReply(msgspec.Struct):
    error: _Objection


class CheckClient:
    """Each request has a connection of its own, so that a balancer spreads them over its replicas."""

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

    async def fetch(self, request: SentRequest, shape: type[Shape], retried: Statuses = _BUSY) -> Shape:
        async with self.open(request, retried) as response:
            return decoded(await response.aread(), shape, request)

    @asynccontextmanager
    async def open(self, request: SentRequest, retried: Statuses = _BUSY) -> AsyncIterator[httpx.Response]:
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

    async def _accepted(self, request: SentRequest, retried: Statuses) -> httpx.Response:
        method = "GET" if request.body is None else "POST"
        prepared = self._http.build_request(method, self.target.url + request.path, json=request.body)
        deadline = monotonic() + self._timeout
        while True:
            async with asyncio.timeout(self._timeout):
                response = await self._http.send(prepared, stream=True)
                if response.status_code == 200:
                    return response
                await response.aread()
            objection = self._objection(response)
            message = f"{request.path} answered {response.status_code}: {objection.message}"
            if objection.code in ("context_length_exceeded", "unsupported_route"):
                raise Skipped(objection.message)
            if response.status_code not in retried:
                raise Refusal(message, request, response.status_code, objection.param)
            if objection.code == "engine_unavailable":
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

    def _objection(self, response: httpx.Response) -> _Objection:
        if response.has_redirect_location:
            return _Objection(f"It redirects to {response.headers['location']}")
        try:
            objection = msgspec.json.decode(response.content, type=_ErrorReply).error
        except ValueError:
            return _Objection(quoted(" ".join(self.target.without_secret(response.text).split())))
        objection.message = self.target.without_secret(objection.message)[:500]
        return objection


def decoded(text: bytes | str, shape: type[Shape], request: SentRequest) -> Shape:
    try:
        return msgspec.json.decode(text, type=shape)
    except ValueError as error:
        raise Fault(f"The reply from {request.path} has the wrong form: {error}.", request) from None


async def frames(response: httpx.Response) -> AsyncIterator[str]:
    """The data of each server-sent event."""
    async for line in response.aiter_lines():
        if line.startswith("data:"):
            yield line.removeprefix("data:").strip()


def _cause(error: BaseException) -> str:
    """httpx wraps the system's error several times, in errors that say less."""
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
