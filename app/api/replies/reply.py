"""What a streamed and a whole reply have in common: each subscribes to a generation, for one client."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from enum import Enum, auto

from starlette.types import Scope, Send

from app.api.replies.adjusted import adjusted_headers
from app.api.replies.encoders import Encoder
from app.errors import ApiError
from app.generation.choice import Choice
from app.generation.delta import Delta
from app.generation.generation import Generation

Headers = list[tuple[bytes, bytes]]
# Saves a reply that has ended, with its error if it failed. If it raises `ApiError`, the client gets that.
Commit = Callable[[ApiError | None], Awaitable[None]]


class Outcome(Enum):
    PENDING = auto()
    # The generation has finished, or has failed with the reply's `_error`.
    ENDED = auto()
    CLIENT_LEFT = auto()


class Reply(ABC):
    """Two tasks work on a reply.

    The task that reads the engine calls `deliver` and `end`, and does the work for each token. The
    request's own task runs `respond`, and sleeps except when there is something to await: sending the
    status, or the end of the response.
    """

    def __init__(self, generation: Generation, encoder: Encoder, commit: Commit | None = None) -> None:
        self._generation = generation
        self._encoder = encoder
        self._commit = commit
        self._outcome = Outcome.PENDING
        self._error: ApiError | None = None
        self._wake = asyncio.Event()

    @abstractmethod
    def deliver(self, choice: Choice, deltas: list[Delta]) -> None: ...

    @abstractmethod
    async def respond(self, scope: Scope, send: Send) -> None:
        """Write the whole HTTP response. Raises the generation's error if no status has been sent."""

    def end(self, error: ApiError | None) -> None:
        self._outcome = Outcome.ENDED
        self._error = error
        self._wake.set()

    def on_disconnect(self) -> None:
        if self._outcome is Outcome.PENDING:
            self._outcome = Outcome.CLIENT_LEFT
        self._generation.unsubscribe(self)
        self._wake.set()

    async def _send_status(self, send: Send, headers: Headers) -> None:
        for name, value in adjusted_headers(self._generation.view.adjusted).items():
            headers = [*headers, (name.encode(), value.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
