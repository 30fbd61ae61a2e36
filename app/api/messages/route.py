from fastapi import Request, Response

from app.api.body import read_body
from app.api.encoder import encode
from app.api.exchange import exchange_of
from app.api.messages.encoder import MessagesEncoder
from app.api.messages.request import CountTokensRequest, MessagesRequest
from app.api.messages.shapes import AnthropicErrorBody, MessageObject, TokenCount
from app.api.openapi import describe
from app.api.reply import reply, service_of
from app.api.routing import direct_router

router = direct_router("Anthropic")


@router.post(
    "/v1/messages", **describe(MessagesRequest, MessageObject, streams=True, error=AnthropicErrorBody)
)
async def create_message(request: Request) -> Response:
    """Continue a conversation. A final assistant message is the start of the answer."""
    body = await read_body(request, MessagesRequest)
    return await reply(request, body.task(), MessagesEncoder, body.stream)


@router.post(
    "/v1/messages/count_tokens", **describe(CountTokensRequest, TokenCount, error=AnthropicErrorBody)
)
async def count_tokens(request: Request) -> Response:
    """The length of the prompt that this request would make, even if it doesn't fit the context."""
    body = await read_body(request, CountTokensRequest)
    (prompt,) = await service_of(request).render(body.task(), exchange_of(request.scope).caller)
    return Response(encode({"input_tokens": len(prompt.tokens)}), media_type="application/json")
