"""Runs a generation as an HTTP response, for every protocol."""

import asyncio
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.api.connection import SCOPE_KEY, Connection
from app.api.encoder import Encoder, encode
from app.api.errors import error_response
from app.api.exchange import exchange_of
from app.errors import Refusal
from app.generation.choice import Choice
from app.generation.delta import Delta, Transcript
from app.generation.generation import Generation
from app.generation.service import Service
from app.generation.task import Task

Headers = list[tuple[bytes, bytes]]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# A stream's status waits this long for the first token, so that an early failure can still be an HTTP error.
_HOLD_SECONDS = 1
_INLINE_ENTRIES = 512
# Some clients split lines at these as well.
_LINE_SEPARATORS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]


def service_of(request: Request) -> Service:
    return request.app.state.service


async def reply(
    request: Request, task: Task, new_encoder: Callable[[Generation], Encoder], stream: bool
) -> Response:
    exchange = exchange_of(request.scope)
    generation = exchange.generation = await service_of(request).prepare(task, exchange.caller)
    try:
        return (_Stream if stream else _Whole)(generation, new_encoder(generation))
    except BaseException:
        generation.close()
        raise


class _Reply(Response):
    """The generation's sink and the connection's watcher. Its own task sleeps while tokens flow."""

    def __init__(self, generation: Generation, encoder: Encoder) -> None:
        self._generation = generation
        self._encoder = encoder
        self._ended = False
        self._refusal: Refusal | None = None
        self._woken = asyncio.Event()
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._connection: Connection = scope[SCOPE_KEY]
        self._connection.watch(self)
        try:
            if not self._connection.is_lost:
                await self._generation.start(self)
                await self._woken.wait()
                await self._respond(scope, receive, send)
        finally:
            self._generation.close()
            if self._connection.watcher is self:
                self._connection.watch(None)

    def deliver(self, choice: Choice, deltas: list[Delta]) -> None:
        raise NotImplementedError

    def end(self, refusal: Refusal | None) -> None:
        self._ended, self._refusal = True, refusal
        self._woken.set()

    def lost(self) -> None:
        self._generation.close()
        self._woken.set()

    def silent(self, seconds: float) -> None:
        pass

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError

    async def _begin(self, send: Send, headers: Headers) -> None:
        if adjusted := self._generation.task.adjusted:
            report = ", ".join(f"{field}={value}" for field, value in adjusted.items())
            headers = [*headers, (b"x-request-adjusted", report.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})


class _Whole(_Reply):
    def __init__(self, generation: Generation, encoder: Encoder) -> None:
        super().__init__(generation, encoder)
        self._transcripts = [Transcript() for _ in generation.choices]

    def deliver(self, choice: Choice, deltas: list[Delta]) -> None:
        transcript = self._transcripts[choice.index]
        transcript.token_ids += choice.new_tokens
        transcript.extend(deltas)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._refusal:
            await error_response(scope, self._refusal)(scope, receive, send)
        elif self._ended:
            is_long = sum(len(transcript.entries) for transcript in self._transcripts) > _INLINE_ENTRIES
            body = await asyncio.to_thread(self._encode) if is_long else self._encode()
            await self._begin(
                send, [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
            )
            await send({"type": "http.response.body", "body": body})

    def _encode(self) -> bytes:
        return encode(self._encoder.whole(self._transcripts))


class _Stream(_Reply):
    def __init__(self, generation: Generation, encoder: Encoder) -> None:
        super().__init__(generation, encoder)
        # Frames wait here for the headers, and a choice's last ones for the end of the stream.
        self._held: list[bytes] = []
        self._flowing = False

    def deliver(self, choice: Choice, deltas: list[Delta]) -> None:
        frames = self._encoder.step(choice, deltas)
        if not frames.isascii():
            frames = _without_line_separators(frames)
        if not self._flowing or (choice.finish_reason and not self._generation.unfinished):
            self._held.append(frames)
            self._woken.set()
        elif frames:
            self._write(frames)

    def silent(self, seconds: float) -> None:
        interval = self._generation.settings.sse_keep_alive_interval
        if self._flowing:
            if interval and seconds >= interval:
                self._write(b": keep-alive\n\n")
        # The engine may yet refuse a grammar, so that wait is as long as proxies allow.
        elif seconds >= (
            (interval or seconds + 1) if self._generation.plans[0].order.grammar else _HOLD_SECONDS
        ):
            self._woken.set()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._refusal:
            return await error_response(scope, self._refusal)(scope, receive, send)
        if self._connection.is_lost:
            return
        await self._begin(send, _STREAM_HEADERS)
        self._write = self._connection.chunks.write
        if not self._ended:
            if frames := self._take_held():
                self._write(frames)
            self._flowing = True
            while not (self._ended or self._connection.is_lost):
                self._woken.clear()
                await self._woken.wait()
            self._flowing = False
        if self._ended:
            refusal = exchange_of(scope).refusal = self._refusal
            last = self._encoder.failure(refusal) if refusal else self._encoder.closing()
            rest = self._connection.chunks.take_unsent() + self._take_held() + _without_line_separators(last)
            await send({"type": "http.response.body", "body": rest})

    def _take_held(self) -> bytes:
        frames, self._held = b"".join(self._held), []
        return frames


def _without_line_separators(frames: bytes) -> bytes:
    for raw, escaped in _LINE_SEPARATORS:
        if raw[-1] in frames:  # A search for one byte is far quicker.
            frames = frames.replace(raw, escaped)
    return frames
