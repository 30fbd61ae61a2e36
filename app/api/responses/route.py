from functools import partial

from fastapi import Request, Response

from app.api.body import read_body
from app.api.openapi import describe
from app.api.reply import reply
from app.api.responses.encoder import ResponsesEncoder
from app.api.responses.request import ResponsesRequest
from app.api.responses.shapes import ResponseObject
from app.api.routing import direct_router
from app.errors import Refusal

router = direct_router("OpenAI")


@router.post("/v1/responses", **describe(ResponsesRequest, ResponseObject, streams=True))
async def create_response(request: Request) -> Response:
    """Continue a conversation that is given as items. Nothing is stored, so each request holds all of it."""
    body = await read_body(request, ResponsesRequest)
    try:
        return await reply(request, body.task(), partial(ResponsesEncoder, body), body.stream)
    except Refusal as refusal:
        if refusal.param and refusal.param.startswith("messages"):
            refusal.param = "input"
        raise
