"""Writes a stream's frames through ASGI's `send`, and drops a client that can't keep up with them.

The number of unread bytes doesn't tell such a client from a good one. A Responses stream repeats all of a
text's logprobs when the text ends, which may be tens of megabytes at once, and no client reads that before
the next token. So a client is dropped for one of three reasons:

1. It lags. Each ordinary write adds to its lag, and each byte that it reads takes from it. A burst, which is
   one large write, adds nothing, so a client that reads as fast as the model writes never lags.
2. It has read nothing for `--client-timeout`.
3. Bursts have piled up. This bounds the memory of a stream that has little else.
"""

import asyncio
from collections.abc import Callable, Iterator
from typing import NamedTuple

from starlette.types import Send

from app.metrics import DROPPED_CLIENTS

# The most that is handed on at once. What lies below `send` doesn't say how much of a write has been read.
SLICE_BYTES = 2**16
# What waits may be this many times the limit on lag, or the largest burst if that is more.
_MAX_BURSTS = 16


class ReaderLimits(NamedTuple):
    max_lag_bytes: int
    stall_seconds: float


class AsgiWriter:
    """A `FrameWriter`. Frames gather in a buffer, and a task of its own passes them to `send`."""

    def __init__(self, send: Send, limits: ReaderLimits, disconnect: Callable[[], None]) -> None:
        self._send = send
        self._limits = limits
        self._disconnect = disconnect
        # A slice stays here until `send` has returned.
        self._unsent = bytearray()
        self._lag = 0
        self._burst_above = min(SLICE_BYTES, limits.max_lag_bytes // 4)
        self._max_unsent = _MAX_BURSTS * limits.max_lag_bytes
        self._more_to_come = True
        # What `finish` has yet to add.
        self._rest: Iterator[bytes] = iter(())
        self._is_dropped = False
        self._has_work = asyncio.Event()
        self._sender = asyncio.create_task(self._send_all())

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent)

    def write(self, frames: bytes) -> None:
        if self._lag > self._limits.max_lag_bytes or len(self._unsent) > self._max_unsent:
            self._drop()
        if self._is_dropped:
            return
        if len(frames) > self._burst_above:
            self._max_unsent = max(self._max_unsent, _MAX_BURSTS * len(frames))
        else:
            self._lag += len(frames)
        self._unsent += frames
        self._has_work.set()

    def flush(self) -> None:
        """`write` has woken the sender already."""

    async def finish(self, frames: bytes, more: Iterator[bytes] | None = None) -> None:
        if self._is_dropped:
            return
        self._unsent += frames
        self._rest = more or iter(())
        self._more_to_come = False
        self._has_work.set()
        await self._sender

    def close(self) -> None:
        self._sender.cancel()

    def _drop(self) -> None:
        if not self._is_dropped:
            self._is_dropped = True
            DROPPED_CLIENTS.inc()
            self._disconnect()

    async def _send_all(self) -> None:
        more_body = True
        try:
            while more_body:
                await self._has_work.wait()
                while len(self._unsent) <= SLICE_BYTES and (piece := next(self._rest, None)) is not None:
                    self._unsent += piece
                    await asyncio.sleep(0)
                more_body = self._more_to_come or len(self._unsent) > SLICE_BYTES
                await self._send_slice(more_body)
                if self._more_to_come and not self._unsent:
                    self._has_work.clear()
        except TimeoutError:
            self._drop()
        except OSError:  # ASGI's way to say that the connection is closed.
            self._disconnect()

    async def _send_slice(self, more_body: bool) -> None:
        body = bytes(self._unsent[:SLICE_BYTES])
        async with asyncio.timeout(self._limits.stall_seconds):
            await self._send({"type": "http.response.body", "body": body, "more_body": more_body})
        del self._unsent[: len(body)]
        self._lag = max(self._lag - len(body), 0)
