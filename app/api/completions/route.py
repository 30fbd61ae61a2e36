from functools import partial

from fastapi import Request, Response

from app.api.completions.encoder import CompletionEncoder
from app.api.completions.request import CompletionRequest
from app.api.http.body import read_body, work_on_body
from app.api.http.openapi import describe
from app.api.http.reply_schemas import Completion
from app.api.http.routing import direct_router
from app.api.replies.response import GenerationResponse

router = direct_router("OpenAI")


@router.post("/v1/completions", **describe(CompletionRequest, Completion, streams=True))
async def create_completion(request: Request) -> Response:
    """Continue or score raw prompts. No chat template is applied, and the output is not parsed."""
    body = await read_body(request, CompletionRequest)
    task = await work_on_body(request, body.task)
    return GenerationResponse(request, task, partial(CompletionEncoder, body), stream=body.stream)
