from functools import partial

from fastapi import Request, Response

from app.api.body import read_body
from app.api.chat.encoder import ChatEncoder
from app.api.chat.request import ChatRequest
from app.api.openapi import describe
from app.api.reply import reply
from app.api.routing import direct_router
from app.api.shapes import ChatCompletion

router = direct_router("OpenAI")


@router.post("/v1/chat/completions", **describe(ChatRequest, ChatCompletion, streams=True))
async def create_chat_completion(request: Request) -> Response:
    """Continue a conversation. Reasoning and tool calls come apart from the answer."""
    body = await read_body(request, ChatRequest)
    return await reply(request, body.task(), partial(ChatEncoder, body), body.stream)
