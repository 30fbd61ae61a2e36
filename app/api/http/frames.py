"""How a reply reaches its client: a writer for a stream's frames, and word that the client has gone.

The writer has two forms. The plain one uses nothing but ASGI, so it works under any server, test client or
middleware. The direct one is taken when our own connection has put its socket into the request's scope.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from starlette.requests import Request
from starlette.types import Scope, Send

from app.api.http.asgi_writer import AsgiWriter, ReaderLimits
from app.api.http.context import context_of, service_of
from app.api.http.socket_writer import ClientSocket, SocketWriter
from app.work import commit

# The name of the ASGI extension that holds a `ClientSocket`. Without it, the plain forms are used.
SOCKET_EXTENSION = "prefrontal.socket"


class FrameWriter(Protocol):
    """Writes the body of a response whose headers have been sent."""

    def write(self, frames: bytes) -> None:
        """Never waits, because the task that reads the engine calls it. A client that lags is dropped."""

    def flush(self) -> None:
        """Hand on now what would otherwise wait for the rest of the step."""

    async def finish(self, frames: bytes, more: Iterator[bytes] | None = None) -> None:
        """Write the last frames, and end the response. `more` is drawn on only as the client reads."""

    def close(self) -> None:
        """Write nothing more. Safe to repeat, and after `finish`."""


def frame_writer(scope: Scope, send: Send, max_lag: int, on_disconnect: Callable[[], None]) -> FrameWriter:
    limits = ReaderLimits(max_lag, service_of(Request(scope)).settings.client_timeout)
    if socket := socket_of(scope):
        return SocketWriter(socket, send, limits)
    return AsgiWriter(send, limits, on_disconnect)


@contextmanager
def watching_client(scope: Scope, on_disconnect: Callable[[], None]) -> Iterator[None]:
    """Call `on_disconnect` if the client goes, or has gone. The gate no longer cancels the request."""
    context = context_of(scope)
    commit()
    context.on_disconnect = on_disconnect
    try:
        if context.has_client_left:
            on_disconnect()
        yield
    finally:
        context.on_disconnect = None


def socket_of(scope: Scope) -> ClientSocket | None:
    return (scope.get("extensions") or {}).get(SOCKET_EXTENSION)
