"""A JSON response of any size, which is made while it is sent.

One call to the encoder keeps the interpreter's lock until it is done, and needs the whole value and the whole
text in memory. Logprobs, token ids and vectors can run to hundreds of megabytes. So such a value is walked,
and its long lists are encoded a few hundred members at a time.
"""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.api.http.context import context_of
from app.api.replies.encoders import LongList, encode
from app.work import in_thread

_BATCH = 256
# The first bytes are made on the event loop, since most responses have no more.
_INLINE_BYTES = 2**15
_CHUNK_BYTES = 2**20
_NESTED = (dict, list, LongList, array)


class LargeJsonResponse(Response):
    """One of under a megabyte has a `content-length`, and a larger one comes in chunks."""

    def __init__(self, value: Any, headers: Mapping[str, str] | None = None) -> None:
        self.background = None
        self.raw_headers = [(b"content-type", b"application/json")]
        self.headers.update(headers or {})
        self._pieces = json_pieces(value)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.send(scope, send)

    async def send(self, scope: Scope, send: Send) -> None:
        body = self._take(_INLINE_BYTES)
        if len(body) >= _INLINE_BYTES:
            body += await in_thread(self._take, _CHUNK_BYTES)
        if len(body) < _CHUNK_BYTES:
            self.headers["content-length"] = str(len(body))
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while len(body) >= _CHUNK_BYTES:
            await send({"type": "http.response.body", "body": body, "more_body": True})
            if context_of(scope).has_client_left:
                return
            body = await in_thread(self._take, _CHUNK_BYTES)
        await send({"type": "http.response.body", "body": body})

    def _take(self, size: int) -> bytes:
        """Fewer than `size` bytes only at the end."""
        taken = bytearray()
        while len(taken) < size and (piece := next(self._pieces, None)) is not None:
            taken += piece
        return bytes(taken)


def json_pieces(value: Any) -> Iterator[bytes]:
    """Joined, they are what `encode` gives."""
    if isinstance(value, dict):
        yield b"{"
        for at, (key, member) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if at else b"", encode(str(key)))
            yield from json_pieces(member)
        yield b"}"
    elif isinstance(value, list) and value and isinstance(value[0], _NESTED):
        for at, member in enumerate(value):
            yield b"," if at else b"["
            yield from json_pieces(member)
        yield b"]"
    elif isinstance(value, list | array):
        yield from _list_pieces(_batches(value))
    elif isinstance(value, LongList):
        yield from _list_pieces(map(value.write, _batches(value.members)))
    else:
        yield encode(value)


def _batches(members: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(members)
    while batch := list(islice(rest, _BATCH)):
        yield batch


def _list_pieces(batches: Iterable[list[Any]]) -> Iterator[bytes]:
    yield b"["
    for at, batch in enumerate(batches):
        yield (b"," if at else b"") + encode(batch)[1:-1]
    yield b"]"
