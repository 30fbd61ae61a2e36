"""A streamed reply: server-sent events, written as the engine's steps arrive."""

import asyncio
from time import monotonic

from starlette.types import Scope, Send

from app.api.http.context import context_of
from app.api.http.frame_writers import FrameWriter, frame_writer
from app.api.replies.encoders import Encoder
from app.api.replies.reply import Commit, Outcome, Reply
from app.errors import ApiError
from app.generation.choice import Choice
from app.generation.delta import Delta
from app.generation.generation import Generation
from app.settings import Settings

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_HOLD_SECONDS = 1
KEEP_ALIVE = b": keep-alive\n\n"
# JSON may hold these raw, but some clients split lines at them.
_LINE_SEPARATORS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


class StreamedReply(Reply):
    """A stream goes through three phases.

    Holding: the status is not sent yet, so a failure can still be an HTTP error, which clients retry.
        It lasts until the first step, or for a short time if the engine is busy.
    Flowing: `deliver` writes each step's frames. The request's task wakes only to fill a long silence.
    Closing: the request's task writes the last step and the closing frames together, in one write.

    There is a writer only while it flows. At other times, frames are held for the request's task.
    """

    def __init__(
        self, generation: Generation, encoder: Encoder, settings: Settings, commit: Commit | None = None
    ) -> None:
        super().__init__(generation, encoder, commit)
        self._settings = settings
        self._writer: FrameWriter | None = None
        self._held = b""
        self._last_write = 0.0

    def deliver(self, choice: Choice, deltas: list[Delta]) -> None:
        frames = self._encoder.step(choice, deltas)
        if not frames.isascii():
            frames = escape_line_separators(frames)
        if self._writer is None or not self._generation.unfinished:
            self._held += frames
            self._wake.set()
        elif frames:
            self._writer.write(frames)
            self._last_write = monotonic()

    async def respond(self, scope: Scope, send: Send) -> None:
        await self._sleep(self._hold_seconds())
        if self._outcome is Outcome.CLIENT_LEFT:
            return
        if self._error:
            raise self._error
        await self._send_status(send, STREAM_HEADERS)
        writer = frame_writer(scope, send, self._settings.max_stream_buffer_bytes, self.on_disconnect)
        try:
            if self._outcome is Outcome.PENDING:
                await self._flow(writer)
            if self._outcome is Outcome.ENDED:
                if self._commit:
                    await self._commit_or_fail(self._commit)
                context_of(scope).error = self._error
                if pieces := self._encoder.long_ending(self._error):
                    await writer.finish(self._held, map(escape_line_separators, pieces))
                else:
                    await writer.finish(self._held + self._closing_frames())
        finally:
            writer.close()

    async def _commit_or_fail(self, commit: Commit) -> None:
        try:
            await commit(self._error)
        except ApiError as error:
            self._error = self._error or error

    def _hold_seconds(self) -> float | None:
        if not self._generation.has_grammar:
            return _HOLD_SECONDS
        # The engine may yet refuse the grammar, so this wait is as long as proxies allow.
        return self._settings.sse_keep_alive_interval or None

    async def _flow(self, writer: FrameWriter) -> None:
        """Returns once the outcome is known."""
        self._writer = writer
        self._last_write = monotonic()
        if self._held:
            writer.write(self._held)
            writer.flush()  # The status is still in the transport, and the two leave in one packet.
            self._held = b""
        interval = self._settings.sse_keep_alive_interval
        while self._outcome is Outcome.PENDING:
            self._wake.clear()
            if not interval:
                await self._sleep(None)
            elif (quiet_for := monotonic() - self._last_write) < interval:
                await self._sleep(interval - quiet_for)
            else:
                writer.write(KEEP_ALIVE)
                self._last_write = monotonic()
        self._writer = None

    async def _sleep(self, seconds: float | None) -> None:
        """Until woken, or for `seconds` at most."""
        if seconds is None:
            await self._wake.wait()
            return
        timer = asyncio.get_running_loop().call_later(seconds, self._wake.set)
        try:
            await self._wake.wait()
        finally:
            timer.cancel()

    def _closing_frames(self) -> bytes:
        frames = self._encoder.last_frames(self._error)
        return escape_line_separators(frames)


def escape_line_separators(frames: bytes) -> bytes:
    for raw, escaped in _LINE_SEPARATORS.items():
        frames = frames.replace(raw, escaped)
    return frames
