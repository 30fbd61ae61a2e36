from functools import partial

from fastapi import Request, Response

from app.api.http.body import read_resent_body, work_on_body
from app.api.http.context import context_of, service_of
from app.api.http.openapi import describe
from app.api.http.reply_schemas import InputTokenCount, ResponseObject
from app.api.http.routing import direct_router
from app.api.replies.adjusted import adjusted_headers
from app.api.replies.encoders import encode
from app.api.replies.response import GenerationResponse
from app.api.responses.encoder import ResponsesEncoder
from app.api.responses.history import NO_STORE, RESEND
from app.api.responses.request import ResponsesRequest
from app.api.responses.stored.creation import recalled_task, respond_with_store
from app.errors import ApiError
from app.generation.task import Task

router = direct_router("OpenAI")


@router.post("/v1/responses", **describe(ResponsesRequest, ResponseObject, streams=True))
async def create_response(request: Request) -> Response:
    """Continue a conversation: one that is given as items or, with `--store`, one that is stored."""
    body = await read_resent_body(request, ResponsesRequest)
    if request.app.state.store:
        return await respond_with_store(request, body)
    task = await unstored_task(request, body)
    return GenerationResponse(request, task, partial(ResponsesEncoder, body), stream=body.stream)


@router.post("/v1/responses/input_tokens", **describe(ResponsesRequest, InputTokenCount))
async def count_input_tokens(request: Request) -> Response:
    """The length of the prompt that this request would make, even if it doesn't fit the context."""
    body = await read_resent_body(request, ResponsesRequest)
    task = await unstored_task(request, body)
    (prompt,) = await service_of(request).render(task, context_of(request.scope).caller)
    count = encode({"object": "response.input_tokens", "input_tokens": len(prompt.tokens)})
    return Response(count, headers=adjusted_headers(task.adjusted), media_type="application/json")


async def unstored_task(request: Request, body: ResponsesRequest) -> Task:
    """Reads what the body names in the store, and writes nothing there."""
    if request.app.state.store:
        return await recalled_task(request, body)
    _refuse_what_needs_a_store(body)
    return await work_on_body(request, body.task)


def _refuse_what_needs_a_store(body: ResponsesRequest) -> None:
    for name, value, advice in (
        ("previous_response_id", body.previous_response_id, RESEND),
        ("conversation", body.named_conversation, RESEND),
        ("background", body.background, "Use stream for a long reply."),
    ):
        if value:
            raise ApiError(f"{name} needs a store. {NO_STORE} {advice}", param=name)
