"""A response that runs with no client. Its only subscriber writes its events to the store."""

import asyncio
import io
from collections.abc import Iterable
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.api.http.context import context_of, service_of
from app.api.replies.adjusted import adjusted_headers
from app.api.replies.content_log import note_admitted
from app.api.replies.encoders import encode
from app.api.responses.encoder import ResponsesEncoder
from app.api.responses.request import ResponsesRequest
from app.api.responses.stored.event_stream import StoredEventStream
from app.api.responses.stored.routing import OwnStore
from app.errors import ApiError
from app.generation.choice import Choice
from app.generation.delta import Delta
from app.generation.generation import Generation
from app.generation.task import Task
from app.logs import log_failure
from app.store.records import Cursor, ResponseInput
from app.work import in_thread

if TYPE_CHECKING:
    from app.store.recording import Recording

_RETRY_SECONDS = 1


class BackgroundResponse(Response):
    """Starts the generation, and answers with the queued response or with a stream of its events."""

    def __init__(
        self, request: Request, task: Task, body: ResponsesRequest, own: OwnStore, prompted: ResponseInput
    ) -> None:
        self.background = None
        self._request = request
        self._task = task
        self._body = body
        self._store = own.store
        self._recording = own.store.recording(own.owner, prompted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context, service = context_of(scope), service_of(self._request)
        generation = await service.prepare(self._task, context.caller)
        try:
            encoder = ResponsesEncoder(self._body, generation.view, stored=True)
            note_admitted(context, generation, encoder, service.settings, stream=self._body.stream)
            queued = encoder.response("queued")
            recorder = _Recorder(generation, encoder, self._recording)
            await self._recording.begin(queued, encoder.queueing())
            context.release_body()
            await service.start(generation)
        except BaseException:
            generation.close()
            await self._recording.discard()
            raise
        self._store.in_background(recorder.commit_when_ended())

        headers = adjusted_headers(generation.view.adjusted)
        response: Response
        if self._body.stream:
            response = StoredEventStream(
                self._request, self._store, Cursor(queued["id"], -1), queued, headers
            )
        else:
            response = Response(encode(queued), headers=headers, media_type="application/json")
        await response(scope, receive, send)


class _Recorder:
    """The generation's subscriber."""

    def __init__(self, generation: Generation, encoder: ResponsesEncoder, recording: "Recording") -> None:
        self._generation = generation
        self._encoder = encoder
        self._recording = recording
        self._error: ApiError | None = None
        self._ended = asyncio.Event()
        recording.on_ended_elsewhere = self._abort
        recording.on_overflow = generation.fail
        generation.subscribe(self)

    def deliver(self, choice: Choice, deltas: list[Delta]) -> None:
        self._recording.add(self._encoder.step(choice, deltas))

    def end(self, error: ApiError | None) -> None:
        self._error = error
        self._ended.set()

    def _abort(self) -> None:
        self._generation.unsubscribe(self)
        self._ended.set()

    async def commit_when_ended(self) -> None:
        try:
            await self._ended.wait()
            if self._recording.is_running:
                await self._commit()
        except Exception as error:
            log_failure("storing a background response", error)
        finally:
            self._generation.unsubscribe(self)
            self._recording.release()

    async def _commit(self) -> None:
        """Nobody waits for this, so it can wait for a database that is down."""
        if pieces := self._encoder.long_ending(self._error):
            frames = await in_thread(_joined, pieces)
        else:
            frames = self._encoder.last_frames(self._error)
        while self._recording.is_running:
            try:
                await self._recording.finish(self._encoder.ended(self._error), frames)
            except ApiError:
                await asyncio.sleep(_RETRY_SECONDS)


def _joined(pieces: Iterable[bytes]) -> bytes:
    """Unlike `bytes.join`, it holds only one piece beside the result, and other threads run in between."""
    whole = io.BytesIO()
    for piece in pieces:
        whole.write(piece)
    return whole.getvalue()
