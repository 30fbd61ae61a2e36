"""A response that is stored while its client waits for it."""

import contextlib
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.api.http.context import context_of, service_of
from app.api.http.frame_writers import watching_client
from app.api.replies.content_log import note_admitted
from app.api.replies.reply import Reply
from app.api.replies.stream import StreamedReply
from app.api.replies.whole import WholeReply
from app.api.responses.encoder import ResponsesEncoder
from app.api.responses.request import ResponsesRequest
from app.api.responses.stored.routing import OwnStore
from app.errors import ApiError
from app.generation.generation import Generation
from app.generation.task import Task
from app.store.quotas import StoreFull
from app.store.records import ResponseInput


class ForegroundResponse(Response):
    """As `GenerationResponse`, with a write before the engine gets the request, and one before the end.

    The first refuses the request early if the store is down, and leaves something to be failed after a
    crash. Between the two, tokens take their usual way.
    """

    def __init__(
        self, request: Request, task: Task, body: ResponsesRequest, own: OwnStore, prompted: ResponseInput
    ) -> None:
        self.background = None
        self._service = service_of(request)
        self._task = task
        self._body = body
        self._prompted = prompted
        self._recording = own.store.recording(own.owner, prompted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        generation = await self._service.prepare(self._task, context.caller)
        with contextlib.closing(generation):
            encoder = ResponsesEncoder(self._body, generation.view, self._body.store)
            note_admitted(context, generation, encoder, self._service.settings, stream=self._body.stream)
            reply = self._new_reply(generation, encoder)
            generation.subscribe(reply)
            try:
                with watching_client(scope, reply.on_disconnect):
                    await self._begin(encoder)
                    context.release_body()
                    await self._service.start(generation)
                    context.generation = generation.view
                    await reply.respond(scope, send)
            finally:
                generation.unsubscribe(reply)
                await self._settle(encoder, id_was_sent=context.status == 200)

    async def _begin(self, encoder: ResponsesEncoder) -> None:
        """Without room, a response runs unstored unless its client has asked for it to be stored."""
        if self._body.store:
            try:
                await self._recording.begin(encoder.response("in_progress"))
                return
            except StoreFull:
                if "store" in self._body.model_fields_set:
                    raise
                encoder.report_unstored()
        if self._prompted.conversation_id:
            await self._recording.begin_unstored_turn()

    def _new_reply(self, generation: Generation, encoder: ResponsesEncoder) -> Reply:
        commit = partial(self._commit, encoder)
        if self._body.stream:
            return StreamedReply(generation, encoder, self._service.settings, commit)
        return WholeReply(generation, encoder, commit)

    async def _commit(self, encoder: ResponsesEncoder, error: ApiError | None) -> None:
        if not self._recording.id:
            return
        try:
            await self._recording.finish(encoder.ended(error))
        finally:
            self._recording.release()

    async def _settle(self, encoder: ResponsesEncoder, *, id_was_sent: bool) -> None:
        """End a response that was never committed: it was refused, or its client has left."""
        if not self._recording.is_running:
            return
        try:
            with contextlib.suppress(ApiError):
                if id_was_sent:
                    await self._recording.finish(encoder.response("cancelled"))
                else:
                    await self._recording.discard()
        finally:
            self._recording.release()
