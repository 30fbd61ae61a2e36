from functools import partial

from fastapi import Request, Response

from app.api.body import read_body
from app.api.completions.encoder import CompletionEncoder
from app.api.completions.request import CompletionRequest
from app.api.openapi import describe
from app.api.reply import reply
from app.api.routing import direct_router
from app.api.shapes import Completion

router = direct_router("OpenAI")


@router.post("/v1/completions", **describe(CompletionRequest, Completion, streams=True))
async def create_completion(request: Request) -> Response:
    """Continue or score raw prompts. No chat template is applied, and the output is not parsed."""
    body = await read_body(request, CompletionRequest)
    return await reply(request, body.task(), partial(CompletionEncoder, body), body.stream)
