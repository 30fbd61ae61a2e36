"""The routes that give a request's tokens and generate nothing, in vLLM's formats."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from fastapi import Request, Response
from pydantic import BaseModel, Field, RootModel

from app.api import limits
from app.api.chat.request import ChatMessages, ChatRequest, ConversationFields
from app.api.completions.request import CompletionRequest
from app.api.fields.content_parts import ContentReader
from app.api.fields.history_builder import ExactHistoryField
from app.api.fields.parsing import work_on_body
from app.api.fields.request_body import CHAT_TEMPLATE, RequestBody, Unsupported
from app.api.generate.media_fields import Features, by_modality, hashes_and_ranges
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
from app.generation.served_model import ModelMedia, ServedModel
from app.generation.task import Task
from app.grammar import Format
from app.json_types import JsonObject
from app.media.media_items import PlacedMedia
from app.prompt.prompt_limits import MAX_CHARACTERS
from app.work import in_thread, reserve
from parsers import Start
from parsers.parser import read_tail

router = direct_router("Tokens")


class TokenizeRequest(ConversationFields, RequestBody):
    """A raw `prompt`, or `messages` with whatever else a chat request would say about its prompt."""

    unsupported: ClassVar[dict[str, Unsupported]] = CHAT_TEMPLATE

    prompt: str | None = None
    messages: ChatMessages = Field([])
    add_special_tokens: bool | None = Field(None, description="For a raw prompt; true by default.")
    return_token_strs: bool = False
    exact_history: ExactHistoryField = None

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
            prompt=prompt,
            model=self.model,
            thinking=self.thinking_policy(),
            exact_history=self.exact_history,
            adjusted=reader.adjusted,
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


class RenderedRequest(BaseModel):
    request_id: str
    model: str
    token_ids: list[int]
    features: Features | None
    sampling_params: dict[str, Any]
    reasoning_ended: bool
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
    return await _render(request, ChatRequest)


@router.post("/v1/completions/render", **describe(CompletionRequest, RenderedRequests))
async def render_completion(request: Request) -> Response:
    """What the engine would be given for this request, as a list with an entry for each prompt."""
    return await _render(request, CompletionRequest)


@router.post("/v1/responses/render", **describe(ResponsesRequest, RenderedRequest))
async def render_response(request: Request) -> Response:
    """What the engine would be given for this request. It reads the store, and stores nothing."""
    return await _render(request, ResponsesRequest)


@router.post("/v1/messages/render", **describe(MessagesRequest, RenderedRequest, error=AnthropicErrorBody))
async def render_message(request: Request) -> Response:
    """The tokens and sampling parameters that the engine would be given for this request."""
    return await _render(request, MessagesRequest)


async def read_task(request: Request, model: type[Any]) -> Task:
    body = await read_body(request, model)
    return await work_on_body(context_of(request.scope).caller, body.task)


async def _render(request: Request, body_model: type[Any]) -> Response:
    """Answer with a body for `/inference/v1/generate`, or for a text completion with a list of them."""
    service, caller = service_of(request), context_of(request.scope).caller
    body = await read_body(request, body_model)
    if isinstance(body, ResponsesRequest):
        task = await responses_task(service, request.app.state.store, body, caller)
    else:
        task = await work_on_body(caller, body.task)
    model, _ = service.serving()
    plans = await service.plan(task, caller)
    adjusted = dict(task.adjusted)
    for plan in plans:
        adjusted |= plan.adjusted
    rendered = await work_on_body(caller, lambda: [_rendered(task, plan, model) for plan in plans])
    if body.media_payload != "metadata":
        adjusted.pop("mm_payload", None)
        adjusted.pop("return_mm_kwargs", None)
    if model.media and (items := plans[0].media):
        model.media.library.publish(items, caller.key.cache_owner)
        room = service.settings.max_body_bytes
        rendered[0]["features"] = await in_thread(_features, items, body.media_payload, model.media, room)
    return LargeJsonResponse(rendered if isinstance(body, CompletionRequest) else rendered[0], adjusted)


def _features(items: Sequence[PlacedMedia], payload: str | None, media: ModelMedia, room: int) -> JsonObject:
    """The items as `Features`. By default each has its URL, from which any front-end can make it again."""
    features = hashes_and_ranges(items)
    if payload is None:
        features["mm_sources"] = by_modality(items, [item.source or None for item in items])
    elif payload == "tensors":
        size = sum(map(media.given.encoded_size, items))
        if size > room:
            message = f"The tensors take {size} bytes, and a request may have {room} (--max-body-bytes)."
            raise ApiError(f"{message} Leave mm_payload out.", param="mm_payload")
        reserve(size)
        ranges = [
            {"offset": item.offset, "length": item.length, "is_embed": media.given.is_embed(item)}
            for item in items
        ]
        features["mm_placeholders"] = by_modality(items, ranges)
        features["kwargs_data"] = by_modality(items, list(map(media.given.encode, items)))
    return features


def _rendered(task: Task, plan: Plan, model: ServedModel) -> JsonObject:
    request = plan.request
    sampling = request.sampling.model_dump(exclude_none=True, exclude={"priority", "logits_processors"})
    opening = read_tail(plan.prompt.tail, plan.family.reasoning, plan.family.header)
    asked = {
        "stop": list(task.stop) or None,
        "include_stop_str_in_output": task.include_stop or None,
        "structured_outputs": task.format and _structured_outputs(task.format),
        "thinking_token_budget": request.thinking_limit and request.thinking_limit.budget,
    }
    return {
        "request_id": request.request_id,
        "model": task.model or model.name,
        "token_ids": request.prompt,
        "features": None,
        "sampling_params": {
            **model.checkpoint.sampling_defaults,
            **sampling,
            **{name: value for name, value in asked.items() if value is not None},
            "n": request.n,
            "max_tokens": request.max_tokens,
        },
        "reasoning_ended": opening.start is Start.CLOSED,
        "cache_salt": request.cache_salt,
        "priority": request.sampling.priority,
    }


def _structured_outputs(format: Format) -> JsonObject:
    name, value = "json" if format.kind == "json_schema" else format.kind, format.value
    if name == "json_object":
        value = True
    elif isinstance(value, bool) or (name == "structural_tag" and not isinstance(value, str)):
        value = encode({"type": name, **value} if isinstance(value, dict) else value).decode()
    return {name: value, "disable_any_whitespace": format.compact}
