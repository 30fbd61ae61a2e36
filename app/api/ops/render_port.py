"""The routes of --render-port: token ids for a router that has no key, such as llm-d's picker.

Whoever reaches that port is a stranger, and the picker passes on bodies that nobody has checked. So the port
has only these two routes, which read no store and no media and give nothing but the ids. All its callers
together count as one key, with caches of its own and a key's share of threads and memory.
"""

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api.chat.request import ChatRequest
from app.api.completions.request import CompletionRequest
from app.api.http.auth import OriginCheck
from app.api.http.context import context_of, service_of
from app.api.http.reply_responses import LargeJsonResponse, error_response
from app.api.http.routing import direct_router
from app.api.ops.token_routes import read_task
from app.errors import ApiError, unavailable
from app.generation.attachments import has_media
from app.generation.task import Task
from app.json_types import JsonObject
from app.keys import Key
from app.settings import Settings

router = direct_router("Tokens")

_STRANGERS = Key(name="render-port", digest=b"render-port", cache_owner=b"\0render-port", has_share=True)
# For each front-end. A rendering takes milliseconds, so only a flood gets here.
_MAX_IN_FLIGHT = 64
# Each rendering counts against --max-num-queued-reqs, of which strangers get at most one in this many.
_QUEUE_SHARE = 4


class AdmitStrangers:
    """Middleware that stands in for the key check. It refuses web pages, and too many requests at once."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._origins = OriginCheck(settings, has_keys=False)
        share = settings.max_num_queued_reqs // (_QUEUE_SHARE * settings.api_server_count)
        self._room = max(min(share, _MAX_IN_FLIGHT), 1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        context.caller.key = _STRANGERS
        error = self._origins.refusal(scope["method"], context.headers)
        if not error and not self._room:
            message = "The render port has too many requests in flight. Try again."
            error = unavailable(message, "too_many_sequences", retry_after=1)
        if error:
            await error_response(scope, error)(scope, receive, send)
            return
        self._room -= 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._room += 1


@router.post("/v1/chat/completions/render")
async def render_chat_completion(request: Request) -> Response:
    (rendered,) = await _token_ids(request, await read_task(request, ChatRequest))
    return LargeJsonResponse(rendered)


@router.post("/v1/completions/render")
async def render_completion(request: Request) -> Response:
    return LargeJsonResponse(await _token_ids(request, await read_task(request, CompletionRequest)))


async def on_other_route(request: Request, _: Exception) -> Response:
    message = "This port serves only POST /v1/chat/completions/render and POST /v1/completions/render."
    return error_response(request.scope, ApiError(message, code="unknown_route", status=404))


async def _token_ids(request: Request, task: Task) -> list[JsonObject]:
    service = service_of(request)
    model, _ = service.serving()
    # For a model that reads only text, media become notes without being read.
    if model.media and has_media(task):
        raise ApiError("The render port reads no media. Use the main port, with a key.", param="messages")
    plans = await service.plan(task, context_of(request.scope).caller)
    return [{"token_ids": plan.request.prompt} for plan in plans]
