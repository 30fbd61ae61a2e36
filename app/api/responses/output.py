"""A block of a reply as an output item."""

from collections.abc import Iterable
from itertools import islice

from msgspec import Raw

from app.api.fields.encoded_reasoning import encode_reasoning
from app.api.openai.custom_tools import input_fields
from app.api.replies.encoder import encode
from app.api.responses.request import ResponsesRequest
from app.generation.delta import Block
from app.generation.view import GenerationView
from app.json_types import JsonObject
from app.store.records import secret_id
from logprobs import Entry
from parsers import Kind

ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
# So many logprob entries make one piece of JSON. `json_pieces` takes a few hundred pieces at a time.
_ENTRIES_A_PIECE = 4


class Item:
    def __init__(self, block: Block, request: ResponsesRequest, generation: GenerationView) -> None:
        self.block = block
        self._token_text = generation.token_text
        # Hidden reasoning has an empty text, and is in `encrypted_content` alone.
        self.hidden = block.kind is Kind.REASONING and bool(generation.task.thinking.hidden)
        self.summarized = block.kind is Kind.REASONING and bool(request.summary) and not self.hidden
        self._has_encrypted_content = self.hidden or "reasoning.encrypted_content" in request.include
        if block.kind is Kind.CALL:
            self._callee = request.toolbox.callee(block.name)
            self.type = "custom_tool_call" if self._callee.custom else "function_call"
        elif block.kind is Kind.REASONING:
            self.type = "reasoning"
        else:
            self.type = "message"
        self.id = secret_id(ID_PREFIXES[self.type])
        # The logprobs so far, each piece the JSON of a few. A stream repeats all of them in four events.
        self._logprobs: list[Raw] = []
        self.logprobs_bytes = 0
        if self.type == "message":
            self.add_logprobs(block.entries)

    def add_logprobs(self, entries: Iterable[Entry]) -> list[Raw]:
        """Returns the pieces for these."""
        start, rest = len(self._logprobs), iter(entries)
        while batch := list(islice(rest, _ENTRIES_A_PIECE)):
            text = encode(self._token_text.objects(batch))[1:-1]
            self._logprobs.append(Raw(text))
            self.logprobs_bytes += len(text)
        return self._logprobs[start:]

    def written(self, status: str) -> JsonObject:
        """The item as far as its block has come."""
        head = {"id": self.id, "type": self.type, "status": status}
        if self.block.kind is Kind.CALL:
            return head | self._call(has_ended=status != "in_progress")
        if self.block.kind is Kind.REASONING:
            return head | self._reasoning()
        return head | {"role": "assistant", "content": [self.part()] if self.block.parts else []}

    def part(self) -> JsonObject:
        if self.type == "reasoning":
            return {"type": "reasoning_text", "text": "" if self.hidden else self.block.text}
        logprobs = list(self._logprobs)
        return {"type": "output_text", "text": self.block.text, "annotations": [], "logprobs": logprobs}

    def summary_part(self) -> JsonObject:
        return {"type": "summary_text", "text": self.block.text}

    def _reasoning(self) -> JsonObject:
        fields: JsonObject = {"summary": [], "content": []}
        if not self.block.parts:
            return fields
        fields["content"].append(self.part())
        if self.summarized:
            fields["summary"].append(self.summary_part())
        if self._has_encrypted_content:
            fields["encrypted_content"] = encode_reasoning(self.block.text)
        return fields

    def _call(self, *, has_ended: bool) -> JsonObject:
        fields = {"call_id": self.block.call_id, "name": self._callee.name}
        if self._callee.namespace:
            fields["namespace"] = self._callee.namespace
        if self._callee.custom:
            fields |= input_fields(self.block.text, self.block.outcome) if has_ended else {"input": ""}
        else:
            fields["arguments"] = self.block.text
        return fields
