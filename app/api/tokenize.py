"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

import asyncio
from typing import Any, ClassVar

from fastapi import Request, Response
from pydantic import BaseModel, Field

from app.api import fields, limits
from app.api.body import read_body
from app.api.chat.conversation import ConversationFields, Message
from app.api.encoder import encode
from app.api.exchange import exchange_of
from app.api.openapi import describe
from app.api.reply import service_of
from app.api.routing import direct_router
from app.errors import Refusal
from app.generation.task import Task

router = direct_router("Tokens")


class TokenizeRequest(ConversationFields, fields.Request):
    """A raw `prompt`, or `messages` with whatever else a chat request would say about its prompt."""

    unsupported: ClassVar[dict[str, tuple[tuple[Any, ...], str]]] = {
        "chat_template": ((), "The operator sets the template, with --chat-template.")
    }

    prompt: str | None = None
    messages: list[Message] = Field([], max_length=limits.MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool | None = Field(None, description="For a raw prompt; true by default.")
    return_token_strs: bool = False

    def task(self) -> Task:
        if (self.prompt is None) == (not self.messages):
            raise Refusal("Give either prompt or messages.", param="prompt")
        if self.prompt is not None:
            return Task(
                prompt=[self.prompt],
                model=self.model,
                add_special_tokens=self.add_special_tokens is not False,
            )
        if self.add_special_tokens:
            raise Refusal(
                "With messages, the chat template writes the special tokens.", param="add_special_tokens"
            )
        return Task(prompt=self.conversation(), model=self.model, thinking=self.thinking_policy())


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(fields.Request):
    tokens: list[fields.TokenId] = Field(max_length=limits.MAX_DETOKENIZED, fail_fast=True)


class Detokenized(BaseModel):
    prompt: str


@router.post("/tokenize", **describe(TokenizeRequest, Tokenized))
async def tokenize(request: Request) -> Response:
    """The tokens that the engine would be given."""
    body, service = await read_body(request, TokenizeRequest), service_of(request)
    model, engine = service.serving()
    (prompt,) = await service.render(body.task(), exchange_of(request.scope).caller)
    names = None
    if body.return_token_strs:
        names = await asyncio.to_thread(model.checkpoint.tokenizer.convert_ids_to_tokens, prompt.ids)
    result = {"count": len(prompt.tokens), "max_model_len": engine.max_model_len, "tokens": prompt.ids}
    return Response(encode(result | {"token_strs": names}), media_type="application/json")


@router.post("/detokenize", **describe(DetokenizeRequest, Detokenized))
async def detokenize(request: Request) -> Response:
    """The text of these tokens, special ones included."""
    body = await read_body(request, DetokenizeRequest)
    model, _ = service_of(request).serving()
    model.check_name(body.model)
    model.check_tokens(body.tokens, "tokens")
    text = await asyncio.to_thread(model.checkpoint.tokenizer.decode, body.tokens)
    return Response(encode({"prompt": text}), media_type="application/json")
