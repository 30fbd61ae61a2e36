from fastapi import Request, Response

from app.api.http.body import read_resent_body, work_on_body
from app.api.http.context import context_of, service_of
from app.api.http.openapi import describe
from app.api.http.reply_schemas import AnthropicErrorBody, MessageObject, TokenCount
from app.api.http.routing import direct_router
from app.api.messages.encoder import MessagesEncoder
from app.api.messages.request import CountTokensRequest, MessagesRequest
from app.api.replies.adjusted import adjusted_headers
from app.api.replies.encoders import encode
from app.api.replies.response import GenerationResponse
from app.generation.service import require_generation

router = direct_router("Anthropic")


@router.post(
    "/v1/messages", **describe(MessagesRequest, MessageObject, streams=True, error=AnthropicErrorBody)
)
async def create_message(request: Request) -> Response:
    """Continue a conversation. A final assistant message is the start of the answer."""
    body = await read_resent_body(request, MessagesRequest)
    task = await work_on_body(request, body.task)
    return GenerationResponse(request, task, MessagesEncoder, stream=body.stream)


@router.post(
    "/v1/messages/count_tokens", **describe(CountTokensRequest, TokenCount, error=AnthropicErrorBody)
)
async def count_tokens(request: Request) -> Response:
    """The length of the prompt that this request would make, even if it doesn't fit the context."""
    body = await read_resent_body(request, CountTokensRequest)
    task = await work_on_body(request, body.task)
    require_generation(*service_of(request).serving())
    (prompt,) = await service_of(request).render(task, context_of(request.scope).caller)
    count = encode({"input_tokens": len(prompt.tokens)})
    return Response(count, headers=adjusted_headers(task.adjusted), media_type="application/json")
