"""What chat, text and token completions share in a reply: ids, usage, prompt logprobs and a stream's end."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol

from msgspec import Raw

from app.api.fields.generation_fields import StreamOptions
from app.api.replies.encoders import Encoder, StreamEvent, trainer_keys
from app.api.replies.large_json import LongList, LongMap, encode
from app.errors import ApiError, openai_error
from app.generation.choice import Choice
from app.generation.generation import GenerationView
from app.generation.run import Usage
from app.json_types import JsonObject
from app.prompt import Prompt
from logprobs import MAX_NARROW, Entry, TokenText

# vLLM writes these keys even when they are null. OpenAI's SDK has an attribute only for a key that it got,
# so a program that was written for vLLM fails without them. OpenAI's own keys are left out instead: the SDK
# knows those, and validators of its schema refuse a null `service_tier` or `system_fingerprint`.
_NULL_IN_REPLY = ("kv_transfer_params", "ec_transfer_params", "metrics")
NULL_IN_CHOICE = dict.fromkeys(("token_ids", "routed_experts", "weight_versions"))


class ChunkRequest(Protocol):
    """What a `ChunkEncoder` reads of its request."""

    stream_options: StreamOptions | None
    return_token_ids: bool


class ChunkEncoder(Encoder):
    """The base of their encoders. A chunk is OpenAI's word for the object in one event of their streams."""

    ends_with_done = True

    def __init__(
        self, request: ChunkRequest, generation: GenerationView, id_prefix: str, object_type: str
    ) -> None:
        super().__init__(generation)
        self.reply_id = id_prefix + generation.id
        options = request.stream_options
        self.returns_ids = request.return_token_ids
        self.reports_usage = bool(options and options.include_usage)
        self.usage_in_every_chunk = bool(options and options.include_usage and options.continuous_usage_stats)
        if generation.settings.enable_force_include_usage:
            self.reports_usage = self.usage_in_every_chunk = True
        self.envelope: JsonObject = {
            "id": self.reply_id,
            "object": object_type,
            "created": generation.created_at,
            "model": generation.model_name,
        }
        if generation.settings.fingerprint_value:
            self.envelope["system_fingerprint"] = generation.settings.fingerprint_value

    def empty_reply(self) -> JsonObject:
        """An unstreamed reply, before its choices and its usage."""
        return self.envelope | dict.fromkeys(_NULL_IN_REPLY)

    def chunk(self, part: JsonObject, **more: Any) -> StreamEvent:
        """The event for one part of one choice."""
        if self.usage_in_every_chunk:
            more = {"usage": self.usage(), **more}
        elif self.reports_usage:
            more["usage"] = None
        if part["finish_reason"] and (transfer := self.generation.choices[0].kv_transfer):
            more["kv_transfer_params"] = transfer
        return StreamEvent("", {**self.envelope, "choices": [part], **more})

    def closing(self) -> list[StreamEvent]:
        if not self.reports_usage:
            return []
        return [StreamEvent("", {**self.envelope, "choices": [], "usage": self.usage()})]

    def failure(self, error: ApiError) -> list[StreamEvent]:
        return [StreamEvent("", openai_error(error))]

    def write_scores(self, prompt: Prompt, entries: list[Entry | None]) -> Any:
        top = self.generation.task.sampling.prompt_logprobs or 0
        return prompt_logprobs(self.generation.token_text, entries, top)

    def usage(self, *, before_output: bool = False) -> JsonObject:
        usage = self.generation.usage
        if before_output:
            usage = Usage(usage.prompt_tokens, usage.cached_tokens, 0, 0)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def ending(self, choice: Choice) -> JsonObject:
        """The keys that a finished choice carries."""
        # "length" is OpenAI's only word for output that is incomplete.
        reason = "length" if choice.finish_reason == "bad_call" else choice.finish_reason
        keys: JsonObject = {"finish_reason": reason, "stop_reason": choice.stop_reason}
        if choice.content_fallback:
            keys["content_fallback"] = True
        if choice.reasoning_loop:
            keys["reasoning_loop"] = True
        if choice.schema_errors:
            keys["schema_error"] = " ".join(_placed(*item) for item in choice.schema_errors.items())
        if choice.cumulative_logprob is not None and not self.generation.task.thinking.hidden:
            keys["cumulative_logprob"] = choice.cumulative_logprob
        return keys | trainer_keys(choice)


def _placed(call_index: int | None, error: str) -> str:
    return error if call_index is None else f"tool_calls[{call_index}]: {error}"


def prompt_logprobs(token_text: TokenText, entries: list[Entry | None], top: int) -> Raw | LongList:
    """vLLM's `prompt_logprobs`: each token and its `top` alternatives by id, or null for the first."""
    if top > MAX_NARROW:
        maps = [entry and LongMap(partial(_scores, token_text, entry, top)) for entry in entries]
        return LongList(maps, width=top)
    # Encoding all rows in one call would hold up the event loop.
    return Raw(encode([entry and Raw(encode(dict(_scores(token_text, entry, top)))) for entry in entries]))


def _scores(token_text: TokenText, entry: Entry, top: int) -> Iterator[tuple[int, JsonObject]]:
    """One token's own score, and then those of its alternatives, each with its id."""

    def score(token: int, logprob: float, rank: int) -> tuple[int, JsonObject]:
        return token, {"logprob": logprob, "rank": rank, "decoded_token": token_text.text(token)}

    yield score(entry.token_id, entry.logprob, entry.rank)
    for token, logprob, rank in zip(entry.top_ids, entry.top_logprobs, range(1, top + 1), strict=False):
        if token != entry.token_id:
            yield score(token, logprob, rank)
