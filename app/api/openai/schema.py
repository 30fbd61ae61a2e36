"""Describes replies for the OpenAPI page. Replies themselves are written without these models."""

from typing import Literal

from pydantic import BaseModel, Field


class Alternative(BaseModel):
    token: str
    bytes: list[int]
    logprob: float


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]
    reasoning_content: list[TokenLogprob] | None = None
    tool_calls: list[TokenLogprob] | None = None


class RankedToken(BaseModel):
    logprob: float
    rank: int
    decoded_token: str


class CalledFunction(BaseModel):
    name: str
    arguments: str


class _Call(BaseModel):
    id: str
    outcome: Literal["repaired", "cut", "broken"] | None = None


class FunctionToolCall(_Call):
    type: Literal["function"]
    function: CalledFunction


class CalledCustomTool(BaseModel):
    name: str
    input: str
    partial_arguments: str | None = None


class CustomToolCall(_Call):
    type: Literal["custom"]
    custom: CalledCustomTool


class AssistantMessage(BaseModel):
    role: str = Field(examples=["assistant"])
    content: str | None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[FunctionToolCall | CustomToolCall] | None = None


class CompletionUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[Literal["reasoning_tokens"], int]


class _Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None = None
    schema_error: str | None = None
    cumulative_logprob: float | None = None
    token_ids: list[int] | None = None


class _AboutPrompt(BaseModel):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, RankedToken] | None] | None = None


class _Envelope(BaseModel):
    id: str
    created: int
    model: str
    system_fingerprint: str | None = None
    usage: CompletionUsage


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    content_fallback: bool = False


class ChatCompletion(_Envelope, _AboutPrompt):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice, _AboutPrompt):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
