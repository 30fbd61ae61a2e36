"""The `render` routes: what the engine would be given for a request. Routers match the ids with KV events."""

from collections import defaultdict
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel, RootModel

from app.api.chat.request import ChatRequest
from app.api.completions.request import CompletionRequest
from app.api.http.body import read_body, read_resent_body, work_on_body
from app.api.http.context import context_of, service_of
from app.api.http.openapi import describe
from app.api.messages.request import MessagesRequest
from app.api.messages.schema import AnthropicErrorBody
from app.api.ops.tokenize import router
from app.api.replies.adjusted import adjusted_headers
from app.api.replies.large_json import LargeJsonResponse
from app.api.responses.request import ResponsesRequest
from app.api.responses.route import unstored_task
from app.generation.planning import Plan
from app.generation.task import Task
from app.json_types import JsonObject


class Placeholder(BaseModel):
    offset: int
    length: int


class MediaFeatures(BaseModel):
    """By modality, in the order of the prompt."""

    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[Placeholder]]


class RenderedRequest(BaseModel):
    request_id: str
    model: str
    token_ids: list[int]
    features: MediaFeatures | None
    sampling_params: dict[str, Any]
    cache_salt: str | None
    priority: int


class RenderedRequests(RootModel[list[RenderedRequest]]):
    pass


@router.post("/v1/chat/completions/render", **describe(ChatRequest, RenderedRequest))
async def render_chat_completion(request: Request) -> Response:
    body = await read_resent_body(request, ChatRequest)
    return await _render(request, await work_on_body(request, body.task))


@router.post("/v1/completions/render", **describe(CompletionRequest, RenderedRequests))
async def render_completion(request: Request) -> Response:
    """A list, with an entry for each prompt."""
    body = await read_body(request, CompletionRequest)
    return await _render(request, await work_on_body(request, body.task), as_list=True)


@router.post("/v1/responses/render", **describe(ResponsesRequest, RenderedRequest))
async def render_response(request: Request) -> Response:
    """It reads what the request names in the store, and stores nothing."""
    body = await read_resent_body(request, ResponsesRequest)
    return await _render(request, await unstored_task(request, body))


@router.post("/v1/messages/render", **describe(MessagesRequest, RenderedRequest, error=AnthropicErrorBody))
async def render_message(request: Request) -> Response:
    body = await read_resent_body(request, MessagesRequest)
    return await _render(request, await work_on_body(request, body.task))


async def _render(request: Request, task: Task, *, as_list: bool = False) -> Response:
    service = service_of(request)
    model, _ = service.serving()
    plans = await service.plan(task, context_of(request.scope).caller)
    adjusted = dict(task.adjusted)
    for plan in plans:
        adjusted |= plan.adjusted
    name, defaults = task.model or model.name, model.checkpoint.sampling_defaults
    rendered = await work_on_body(request, lambda: [_rendered(plan, name, defaults) for plan in plans])
    return LargeJsonResponse(rendered if as_list else rendered[0], adjusted_headers(adjusted))


def _features(plan: Plan) -> JsonObject | None:
    if not plan.media:
        return None
    hashes, placeholders = defaultdict(list), defaultdict(list)
    for item in plan.media:
        hashes[item.modality].append(item.hash)
        placeholders[item.modality].append({"offset": item.offset, "length": item.length})
    return {"mm_hashes": hashes, "mm_placeholders": placeholders}


def _rendered(plan: Plan, model_name: str, sampling_defaults: JsonObject) -> JsonObject:
    request = plan.request
    sampling = request.sampling.model_dump(exclude_none=True, exclude={"priority", "logits_processors"})
    return {
        "request_id": request.request_id,
        "model": model_name,
        "token_ids": request.prompt,
        "features": _features(plan),
        "sampling_params": {
            **sampling_defaults,
            **sampling,
            "n": request.n,
            "max_tokens": request.max_tokens,
        },
        "cache_salt": request.cache_salt,
        "priority": request.sampling.priority,
    }
