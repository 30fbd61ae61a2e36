"""Describes a response for the OpenAPI page. Responses themselves are written without these models."""

from typing import Literal

from pydantic import BaseModel

from app.api.openai.schema import TokenLogprob


class _Item(BaseModel):
    id: str
    status: Literal["completed", "incomplete"]


class InputTokenCount(BaseModel):
    object: Literal["response.input_tokens"]
    input_tokens: int


class ReasoningText(BaseModel):
    type: Literal["reasoning_text"]
    text: str


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: list[ReasoningText]
    encrypted_content: str | None = None


class OutputText(BaseModel):
    type: Literal["output_text"]
    text: str
    logprobs: list[TokenLogprob]


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]
    schema_error: str | None = None


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: str | None = None
    outcome: Literal["repaired", "cut", "broken"] | None = None
    schema_error: str | None = None


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str


class CustomToolCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str
    partial_arguments: str | None = None


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponseObject(BaseModel, extra="allow"):
    """The request's settings come back too, as they were served."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    error: dict[Literal["code", "message"], str] | None
    incomplete_details: dict[Literal["reason"], Literal["max_output_tokens"]] | None
    output: list[ReasoningItem | MessageItem | FunctionCallItem | CustomToolCallItem]
    usage: ResponseUsage | None
    content_fallback: bool = False
    end_turn: Literal[False] | None = None
