"""The routes that give a request's tokens and generate nothing, in vLLM's formats."""

from collections import defaultdict
from typing import Annotated, Any, ClassVar

from fastapi import Request, Response
from pydantic import BaseModel, Field, RootModel

from app.api import limits
from app.api.chat.request import ChatMessages, ChatRequest, ConversationFields
from app.api.completions.request import CompletionRequest
from app.api.fields.content_parts import ContentReader
from app.api.fields.parsing import work_on_body
from app.api.fields.request_body import CHAT_TEMPLATE, RequestBody, Unsupported
from app.api.http.context import context_of, read_body, service_of
from app.api.http.reply_responses import LargeJsonResponse
from app.api.http.reply_schemas import AnthropicErrorBody
from app.api.http.routing import describe, direct_router
from app.api.messages.request import MessagesRequest
from app.api.replies.large_json import LongList, encode
from app.api.responses.request import ResponsesRequest
from app.api.responses.stored_replies import responses_task
from app.engine.sampling_options import TokenId
from app.errors import ApiError
from app.generation.planning import Plan
from app.generation.task import Task
from app.json_types import JsonObject
from app.prompt.prompt_limits import MAX_CHARACTERS
from app.work import in_thread

router = direct_router("Tokens")


class TokenizeRequest(ConversationFields, RequestBody):
    """A raw `prompt`, or `messages` with whatever else a chat request would say about its prompt."""

    unsupported: ClassVar[dict[str, Unsupported]] = CHAT_TEMPLATE

    prompt: str | None = None
    messages: ChatMessages = Field([])
    add_special_tokens: bool | None = Field(None, description="For a raw prompt; true by default.")
    return_token_strs: bool = False

    def task(self) -> Task:
        has_prompt, has_messages = self.prompt is not None, bool(self.messages)
        if has_prompt == has_messages:
            raise ApiError("Give either prompt or messages.", param="prompt")
        if self.prompt is not None:
            return Task(
                prompt=[self.prompt],
                model=self.model,
                add_special_tokens=self.add_special_tokens is not False,
            )
        if self.add_special_tokens:
            raise ApiError(
                "With messages, the chat template writes the special tokens.", param="add_special_tokens"
            )
        reader = ContentReader()
        prompt = self.conversation(reader)
        return Task(
            prompt=prompt, model=self.model, thinking=self.thinking_policy(), adjusted=reader.adjusted
        )


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(RequestBody):
    tokens: Annotated[list[TokenId], limits.max_items(limits.MAX_DETOKENIZED)]


class Detokenized(BaseModel):
    prompt: str


class Placeholder(BaseModel):
    offset: int
    length: int


class MediaFeatures(BaseModel):
    """The hashes and places of a prompt's media, by modality and in the prompt's order."""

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


@router.post("/tokenize", **describe(TokenizeRequest, Tokenized))
async def tokenize(request: Request) -> Response:
    """The tokens that the engine would be given."""
    body, service = await read_body(request, TokenizeRequest), service_of(request)
    model, engine = service.serving()
    task = await work_on_body(context_of(request.scope).caller, body.task)
    (prompt,) = await service.render(task, context_of(request.scope).caller)
    names = None
    if body.return_token_strs:
        names = LongList(prompt.tokens, model.checkpoint.tokenizer.convert_ids_to_tokens)
    result = {"count": len(prompt.tokens), "max_model_len": engine.max_model_len, "tokens": prompt.tokens}
    return LargeJsonResponse(result | {"token_strs": names}, task.adjusted)


@router.post("/detokenize", **describe(DetokenizeRequest, Detokenized))
async def detokenize(request: Request) -> Response:
    """The text of these tokens, special ones included."""
    body = await read_body(request, DetokenizeRequest)
    model, _ = service_of(request).serving()
    service_of(request).adapter_for(body.model)

    def write() -> bytes:
        model.check_tokens(body.tokens, "tokens")
        if (size := model.text_bytes(body.tokens)) > MAX_CHARACTERS:
            message = f"These tokens are {size} bytes of text, and the limit is {MAX_CHARACTERS}."
            raise ApiError(f"{message} Send fewer at once.", param="tokens")
        return encode({"prompt": model.prompts.decode(body.tokens)})

    return Response(await in_thread(write), media_type="application/json")


@router.post("/v1/chat/completions/render", **describe(ChatRequest, RenderedRequest))
async def render_chat_completion(request: Request) -> Response:
    """The tokens and sampling parameters that the engine would be given for this request."""
    return await _render(request, await read_task(request, ChatRequest))


@router.post("/v1/completions/render", **describe(CompletionRequest, RenderedRequests))
async def render_completion(request: Request) -> Response:
    """What the engine would be given for this request, as a list with an entry for each prompt."""
    return await _render(request, await read_task(request, CompletionRequest), as_list=True)


@router.post("/v1/responses/render", **describe(ResponsesRequest, RenderedRequest))
async def render_response(request: Request) -> Response:
    """What the engine would be given for this request. It reads the store, and stores nothing."""
    body, caller = await read_body(request, ResponsesRequest), context_of(request.scope).caller
    task = await responses_task(service_of(request), request.app.state.store, body, caller)
    return await _render(request, task)


@router.post("/v1/messages/render", **describe(MessagesRequest, RenderedRequest, error=AnthropicErrorBody))
async def render_message(request: Request) -> Response:
    """The tokens and sampling parameters that the engine would be given for this request."""
    return await _render(request, await read_task(request, MessagesRequest))


async def read_task(request: Request, model: type[Any]) -> Task:
    body = await read_body(request, model)
    return await work_on_body(context_of(request.scope).caller, body.task)


async def _render(request: Request, task: Task, *, as_list: bool = False) -> Response:
    service = service_of(request)
    model, _ = service.serving()
    plans = await service.plan(task, context_of(request.scope).caller)
    adjusted = dict(task.adjusted)
    for plan in plans:
        adjusted |= plan.adjusted
    name, defaults = task.model or model.name, model.checkpoint.sampling_defaults
    rendered = await work_on_body(
        context_of(request.scope).caller, lambda: [_rendered(plan, name, defaults) for plan in plans]
    )
    return LargeJsonResponse(rendered if as_list else rendered[0], adjusted)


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
