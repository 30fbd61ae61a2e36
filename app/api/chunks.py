"""The envelope that chat and text completions share: ids, usage, and the end of a stream."""

import time
from typing import Any

from msgspec import Raw

from app.api.encoder import Encoder, encode, sse
from app.api.errors import openai_error
from app.api.exchange import new_id
from app.api.generate import GenerateRequest
from app.errors import Refusal
from app.generation.choice import Choice
from app.generation.generation import Generation
from logprobs import Entry, Speller

_DONE = b"data: [DONE]\n\n"


class ChunkEncoder(Encoder):
    def __init__(self, request: GenerateRequest, generation: Generation, id_prefix: str, kind: str) -> None:
        super().__init__(generation)
        options = request.stream_options
        self.returns_ids = request.return_token_ids
        self.reports_usage = bool(options and options.include_usage)
        self.usage_in_every_chunk = bool(options and options.include_usage and options.continuous_usage_stats)
        self.envelope: dict[str, Any] = {
            "id": id_prefix + new_id(),
            "object": kind,
            "created": int(time.time()),
            "model": request.model or generation.model.name,
        }

    def chunk(self, part: dict[str, Any], **more: Any) -> bytes:
        if self.reports_usage:
            more["usage"] = self.usage() if self.usage_in_every_chunk else None
        return sse({**self.envelope, "choices": [part], **more})

    def closing(self) -> bytes:
        return (
            sse({**self.envelope, "choices": [], "usage": self.usage()}) + _DONE
            if self.reports_usage
            else _DONE
        )

    def failure(self, refusal: Refusal) -> bytes:
        return sse(openai_error(refusal)) + _DONE

    def usage(self) -> dict[str, Any]:
        usage = self.generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def ending(self, choice: Choice) -> dict[str, Any]:
        """The keys that a finished choice carries."""
        keys: dict[str, Any] = {"finish_reason": choice.finish_reason}
        if choice.stop_reason is not None:
            keys["stop_reason"] = choice.stop_reason
        if choice.content_fallback:
            keys["content_fallback"] = True
        if choice.cumulative_logprob is not None and not self.generation.task.thinking.hidden:
            keys["cumulative_logprob"] = choice.cumulative_logprob
        return keys


def prompt_logprobs(speller: Speller, entries: list[Entry | None], top: int) -> Raw:
    """vLLM's shape: for each token of the prompt, itself and its alternatives by id."""

    def row(entry: Entry) -> Raw:
        ranked = [(entry.token_id, entry.logprob, entry.rank)]
        ranked += zip(entry.top_ids, entry.top_logprobs, range(1, top + 1), strict=False)
        scores = {
            token: {"logprob": logprob, "rank": rank, "decoded_token": speller.text(token)}
            for token, logprob, rank in ranked
        }
        return Raw(encode(scores))

    return Raw(encode([entry and row(entry) for entry in entries]))
