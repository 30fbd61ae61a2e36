"""The response that every generating route returns: it starts a generation and follows it with a reply."""

from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.api.http.context import RequestContext, context_of, service_of
from app.api.http.frame_writers import watching_client
from app.api.replies.content_log import note_admitted
from app.api.replies.encoders import Encoder
from app.api.replies.reply import Reply
from app.api.replies.stream import StreamedReply
from app.api.replies.whole import WholeReply
from app.generation.generation import Generation
from app.generation.task import Task
from app.generation.view import GenerationView


class GenerationResponse(Response):
    """Raises `ApiError` for whatever fails before the status is sent."""

    def __init__(
        self, request: Request, task: Task, new_encoder: Callable[[GenerationView], Encoder], *, stream: bool
    ) -> None:
        # `Response.__init__` would render a body and headers, and neither is known yet.
        self.background = None
        self._service = service_of(request)
        self._task = task
        self._new_encoder = new_encoder
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context, service = context_of(scope), self._service
        generation = await service.prepare(self._task, context.caller)
        context.release_body()
        try:
            reply = self._new_reply(generation, context)
        except BaseException:
            generation.close()
            raise
        generation.subscribe(reply)
        try:
            with watching_client(scope, reply.on_disconnect):
                await service.start(generation)
                context.generation = generation.view
                await reply.respond(scope, send)
        finally:
            generation.unsubscribe(reply)

    def _new_reply(self, generation: Generation, context: RequestContext) -> Reply:
        encoder = self._new_encoder(generation.view)
        note_admitted(context, generation, encoder, self._service.settings, stream=self._stream)
        if self._stream:
            return StreamedReply(generation, encoder, self._service.settings)
        return WholeReply(generation, encoder)
