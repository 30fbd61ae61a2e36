"""A generation as an Anthropic message, or as its events."""

from typing import Any

from msgspec import Raw
from pydantic_core import from_json

from app.api.fields.past_reasoning import encode_reasoning
from app.api.messages.context_management import applied_edits
from app.api.messages.request import MessagesRequest
from app.api.replies.encoders import HOLE, BlockEncoder, PrebuiltEvent, StreamEvent
from app.context.compaction import Compaction
from app.errors import ApiError, anthropic_error
from app.generation.delta import Block, EntryPlace, Transcript
from app.generation.generation import GenerationView
from app.generation.run import Usage
from app.json_types import JsonObject
from app.prompt import Conversation
from logprobs import Entry
from parsers import Kind, Outcome
from parsers.schema.keywords import MAX_REQUIRED

# Clients send back only the thinking that has a signature. This one is for thinking that has its text.
_UNSIGNED = "unsigned"
# By the kind of a block: the type of its deltas, and the key of their text.
_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.CONTENT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}
# A broken call has a reason of its own, so what is left of "bad_call" is a cut one.
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "repetition": "max_tokens",
    "tool_calls": "tool_use",
    "bad_call": "max_tokens",
}
_NO_ENDING = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))


class MessagesEncoder(BlockEncoder):
    """Writes a generation as an Anthropic message, or as its events."""

    entry_place: EntryPlace = None

    def __init__(self, request: MessagesRequest, generation: GenerationView) -> None:
        super().__init__(generation)
        self.reply_id = f"msg_{generation.id}"
        self._request = request
        self._index = -1
        self._hides_reasoning = bool(generation.task.thinking.hidden)
        # The open block, if it is hidden reasoning. Its text waits there for the signature.
        self._hidden: Block | None = None

    def whole(self, transcripts: list[Transcript]) -> JsonObject:
        (transcript,) = transcripts
        content = [self._written(block) | self.marks(block) for block in transcript.blocks]
        if (compaction := self.generation.compaction) and compaction.result:
            content.insert(0, {"type": "compaction", **self._summary(compaction.result)})
        return self._message(content, self._ending(), self._final_usage()) | self._applied_edits()

    def opening(self) -> list[StreamEvent]:
        usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
        return [_event("message_start", message=self._message([], _NO_ENDING, usage))]

    def compacting(self) -> list[StreamEvent]:
        return [_event("ping")]

    def compacted(self, compaction: Compaction) -> list[StreamEvent]:
        self._index += 1
        empty = {"type": "compaction", "content": None, "encrypted_content": None}
        return [
            _event("content_block_start", index=self._index, content_block=empty),
            # The SDK takes each such delta for the whole.
            self._delta_event({"type": "compaction_delta", **self._summary(compaction)}),
            _event("content_block_stop", index=self._index),
        ]

    def open_block(self, block: Block) -> list[StreamEvent]:
        self._index += 1
        self._open = block
        self._hidden = None
        if block.kind is Kind.REASONING and self._hides_reasoning:
            self._hidden = block
        delta_type, key = _DELTAS[block.kind]
        self._prebuilt = PrebuiltEvent(self._delta_event({"type": delta_type, key: HOLE}))
        return [_event("content_block_start", index=self._index, content_block=self._written(block))]

    def grow_block(self, text: str, entries: list[Entry] | None) -> list[StreamEvent]:
        if self._hidden:
            self._hidden.parts.append(text)
            return []
        return [self._prebuilt.fill(text)] if text else []

    def close_block(self, *, is_last: bool) -> list[StreamEvent]:
        stop = _event("content_block_stop", index=self._index, **self.marks(self._open))
        if self._open.kind is not Kind.REASONING:
            return [stop]
        signature = encode_reasoning(self._hidden.text) if self._hidden else _UNSIGNED
        return [self._delta_event({"type": "signature_delta", "signature": signature}), stop]

    def closing(self) -> list[StreamEvent]:
        fields = {"delta": self._ending(), "usage": self._final_usage(), **self._applied_edits()}
        return [_event("message_delta", **fields), _event("message_stop")]

    def failure(self, error: ApiError) -> list[StreamEvent]:
        return [StreamEvent("error", anthropic_error(error, self.generation.request_id))]

    def past_arguments(self, call: Block) -> Any:
        if call.is_runnable:
            return call.text
        return _partial_object(call.text) if self._request.stream else self._unfinished_input(call)

    def _delta_event(self, delta: JsonObject) -> StreamEvent:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _summary(self, compaction: Compaction) -> JsonObject:
        """The fields of a `compaction` block."""
        conversation = self.generation.task.prompt
        assert isinstance(conversation, Conversation)
        packed = self._request.encode_compaction(compaction, conversation.tools)
        return {"content": compaction.summary, "encrypted_content": packed}

    def _applied_edits(self) -> JsonObject:
        if not self._request.context_management.edits:
            return {}
        return {"context_management": applied_edits(self.generation.task.applied_edits)}

    def _written(self, block: Block) -> JsonObject:
        """The block as far as it has come."""
        if block.kind is Kind.REASONING:
            return self._thinking(block)
        if block.kind is Kind.CONTENT:
            # Anthropic's schema requires `citations`, and the AI SDK refuses a null there.
            written: JsonObject = {"type": "text", "text": block.text, "citations": []}
            if self.choice.content_fallback:
                written["content_fallback"] = True
            return written
        return {
            "type": "tool_use",
            "id": block.call_id,
            "name": block.name,
            "caller": {"type": "direct"},
            "input": Raw(block.text) if block.is_runnable else self._unfinished_input(block),
        }

    def _unfinished_input(self, call: Block) -> JsonObject:
        """The object that stands for open JSON: the members that the SDK reads from the stream.

        Claude Code runs an unstreamed call whatever the stop reason, if its input fits the schema. So members
        that could pass for the whole call are not given as such.
        """
        members, use = _partial_object(call.text), self.generation.task.tools
        if not use or (not members and call.outcome is Outcome.CUT):
            return members
        schema = next((tool.parameters for tool in use.tools if tool.name == call.name), None)
        return members if _lacks_required(members, schema or {}) else {"partial_arguments": call.text}

    def _thinking(self, block: Block) -> JsonObject:
        if not block.parts:
            # In a stream, the signature comes last.
            return {"type": "thinking", "thinking": "", "signature": ""}
        if self._hides_reasoning:
            return {"type": "thinking", "thinking": "", "signature": encode_reasoning(block.text)}
        return {"type": "thinking", "thinking": block.text, "signature": _UNSIGNED}

    def _message(self, content: list[JsonObject], ending: JsonObject, usage: JsonObject) -> JsonObject:
        return {
            "id": self.reply_id,
            "type": "message",
            "role": "assistant",
            "model": self.generation.model_name,
            "content": content,
            **ending,
            "usage": usage | {"cache_creation": None, "inference_geo": None, "service_tier": None},
        }

    def _ending(self) -> JsonObject:
        return _NO_ENDING | self._stop_reason() | self.loop_marks() | self.token_fields

    def _stop_reason(self) -> JsonObject:
        finish_reason, matched = self.choice.finish_reason, self.choice.stop_reason
        assert finish_reason
        if self.generation.compaction and not self.generation.compaction.answers:
            return {"stop_reason": "compaction", "stop_details": {"type": "compaction"}}
        # It comes before the token limit, which would leave a client free to run all but the last call.
        if Outcome.BROKEN in self.choice.outcomes or self.choice.fails_strict_schema:
            return {"stop_reason": "schema_enforcement_failed"}
        if finish_reason == "stop" and isinstance(matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        if finish_reason == "length" and self.generation.has_filled_context(self.choice):
            return {"stop_reason": "model_context_window_exceeded"}
        return {"stop_reason": _STOP_REASONS[finish_reason]}

    def _usage(self) -> JsonObject:
        usage = self.generation.reply_usage
        details = {"thinking_tokens": usage.reasoning_tokens}
        return _counts(usage) | {"output_tokens_details": details, "server_tool_use": None}

    def _final_usage(self) -> JsonObject:
        """The reply's usage. That of a summary is only among the `iterations`."""
        if not (compaction := self.generation.compaction):
            return self._usage()
        iterations = [("compaction", compaction.usage)]
        if compaction.answers:
            iterations.append(("message", self.generation.reply_usage))
        listed = [{"type": kind, **_counts(usage), "cache_creation": None} for kind, usage in iterations]
        return self._usage() | {"iterations": listed}


def _counts(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _event(kind: str, **fields: Any) -> StreamEvent:
    return StreamEvent(kind, {"type": kind, **fields})


def _partial_object(arguments: str) -> Any:
    try:
        return from_json(arguments, allow_partial=True)
    except ValueError:
        return {}


def _lacks_required(members: JsonObject, schema: JsonObject) -> bool:
    required = schema.get("required")
    return isinstance(required, list) and any(
        isinstance(key, str) and key not in members for key in required[:MAX_REQUIRED]
    )
