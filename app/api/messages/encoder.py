"""A generation as an Anthropic message, or as its events."""

from typing import Any

from msgspec import Raw
from pydantic_core import from_json

from app.api.blocks import BlockEncoder
from app.api.encoder import encode, sse
from app.api.errors import anthropic_error
from app.api.exchange import new_id
from app.api.turns import Json
from app.errors import Refusal
from app.generation.delta import Block, Transcript
from app.generation.generation import Generation
from logprobs import Entry
from parsers import Kind

# Clients send back only the thinking that has a signature. Nothing checks it.
_SIGNATURE = "unsigned"
_DELTAS = {
    Kind.REASONING: b'"thinking_delta","thinking":',
    Kind.CONTENT: b'"text_delta","text":',
    Kind.CALL: b'"input_json_delta","partial_json":',
}
_DELTA_HEAD = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":%b'
_NO_ENDING = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))


class MessagesEncoder(BlockEncoder):
    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._index = -1

    def whole(self, transcripts: list[Transcript]) -> Json:
        blocks = transcripts[0].blocks
        content = [self._written(block, cut=self.truncated and block is blocks[-1]) for block in blocks]
        return self._message(content, self._ending(), self._usage())

    def opening(self) -> bytes:
        usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
        return _event("message_start", message=self._message([], _NO_ENDING, usage))

    def open_block(self, block: Block) -> bytes:
        self._index += 1
        self._kind = block.kind
        self._head = _DELTA_HEAD % (self._index, _DELTAS[block.kind])
        return _event("content_block_start", index=self._index, content_block=self._written(block, cut=False))

    def grow_block(self, text: str, entries: list[Entry] | None) -> bytes:
        return b"".join((self._head, encode(text), b"}}\n\n"))

    def close_block(self, cut: bool) -> bytes:
        stop = _event("content_block_stop", index=self._index)
        if self._kind is not Kind.REASONING:
            return stop
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return _event("content_block_delta", index=self._index, delta=signature) + stop

    def closing(self) -> bytes:
        return _event("message_delta", delta=self._ending(), usage=self._usage()) + _event("message_stop")

    def failure(self, refusal: Refusal) -> bytes:
        return sse(anthropic_error(refusal, self.generation.caller.request_id), "error")

    def _written(self, block: Block, cut: bool) -> Json:
        if block.kind is Kind.REASONING:
            return {
                "type": "thinking",
                "thinking": block.text,
                "signature": _SIGNATURE if block.parts else "",
            }
        if block.kind is Kind.CONTENT:
            fallback = {"content_fallback": True} if self.choice.content_fallback else {}
            # Anthropic's schema requires `citations`, and the AI SDK refuses a null there.
            return {"type": "text", "text": block.text, "citations": [], **fallback}
        call = {"type": "tool_use", "id": block.call_id, "name": block.name, "caller": {"type": "direct"}}
        return call | {"input": _cut_input(block.text) if cut else Raw(block.text or "{}")}

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        return {
            "id": f"msg_{new_id()}",
            "type": "message",
            "role": "assistant",
            "model": self.generation.task.model or self.generation.model.name,
            "content": content,
            **ending,
            "usage": usage | {"cache_creation": None, "inference_geo": None, "service_tier": None},
        }

    def _ending(self) -> Json:
        finish, matched = self.choice.finish_reason, self.choice.stop_reason
        if finish == "stop" and isinstance(matched, str):
            return _NO_ENDING | {"stop_reason": "stop_sequence", "stop_sequence": matched}
        reason = "max_tokens" if finish == "length" else "tool_use" if finish == "tool_calls" else "end_turn"
        return _NO_ENDING | {"stop_reason": reason}

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
            "server_tool_use": None,
        }


def _event(kind: str, **fields: Any) -> bytes:
    return sse({"type": kind, **fields}, kind)


def _cut_input(arguments: str) -> Any:
    """`input` must be an object. This is the one that the SDK makes of the stream: no unfinished string."""
    try:
        return from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
