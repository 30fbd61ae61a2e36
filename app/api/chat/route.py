from functools import partial

from fastapi import Request, Response

from app.api.chat.encoder import ChatEncoder
from app.api.chat.request import ChatRequest
from app.api.http.body import read_resent_body, work_on_body
from app.api.http.context import service_of
from app.api.http.openapi import describe
from app.api.http.reply_schemas import ChatCompletion
from app.api.http.routing import direct_router
from app.api.replies.response import GenerationResponse

router = direct_router("OpenAI")


@router.post("/v1/chat/completions", **describe(ChatRequest, ChatCompletion, streams=True))
async def create_chat_completion(request: Request) -> Response:
    """Continue a conversation. Reasoning and tool calls come apart from the answer."""
    body = await read_resent_body(request, ChatRequest)
    task = await work_on_body(request, body.task)
    new_encoder = partial(ChatEncoder, body, service_of(request).settings.reasoning_field)
    return GenerationResponse(request, task, new_encoder, stream=body.stream)
