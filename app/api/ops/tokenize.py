"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from typing import Annotated, ClassVar

from fastapi import Request, Response
from pydantic import BaseModel, Field

from app.api import limits
from app.api.chat.conversation import ChatMessages, ConversationFields
from app.api.fields.content import ContentReader
from app.api.fields.unserved import CHAT_TEMPLATE
from app.api.fields.unsupported import RequestBody, Unsupported
from app.api.http.body import read_body, work_on_body
from app.api.http.context import context_of, service_of
from app.api.http.openapi import describe
from app.api.http.routing import direct_router
from app.api.replies.adjusted import adjusted_headers
from app.api.replies.encoders import LongList, encode
from app.api.replies.large_json import LargeJsonResponse
from app.engine.sampling_options import TokenId
from app.errors import ApiError
from app.generation.task import Task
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
    tokens: Annotated[list[TokenId], limits.at_most(limits.MAX_DETOKENIZED)]


class Detokenized(BaseModel):
    prompt: str


@router.post("/tokenize", **describe(TokenizeRequest, Tokenized))
async def tokenize(request: Request) -> Response:
    """The tokens that the engine would be given."""
    body, service = await read_body(request, TokenizeRequest), service_of(request)
    model, engine = service.serving()
    task = await work_on_body(request, body.task)
    (prompt,) = await service.render(task, context_of(request.scope).caller)
    names = None
    if body.return_token_strs:
        names = LongList(prompt.tokens, model.checkpoint.tokenizer.convert_ids_to_tokens)
    result = {"count": len(prompt.tokens), "max_model_len": engine.max_model_len, "tokens": prompt.tokens}
    return LargeJsonResponse(result | {"token_strs": names}, adjusted_headers(task.adjusted))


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
