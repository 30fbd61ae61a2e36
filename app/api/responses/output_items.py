"""A block of a reply as an output item, and the events that stream it."""

from collections.abc import Iterable
from itertools import chain, count, islice
from time import monotonic
from typing import Any

from msgspec import Raw

from app.api.fields.past_reasoning import encode_reasoning
from app.api.fields.tool_fields import input_fields
from app.api.replies.encoders import HOLE, FrameTemplate, encode, sse
from app.api.replies.large_json import json_pieces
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
            self._callee = request.tool_set.client_tool(block.name)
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


# By an item's type: the stem of the events that carry its text, and the text's key in the last of them.
_TEXT_EVENTS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}
# Codex gives up on a stream that has no event for five minutes, and takes no comment for one.
_MAX_QUIET_SECONDS = 10
# Logprobs of more bytes are not repeated in the task that reads the engine.
_LONG_LOGPROBS_BYTES = 2**22


class Events:
    """Numbers the events of one stream."""

    def __init__(self) -> None:
        self.numbers = count()
        # Once an event is too long to be made at once, it and all later ones wait here for the stream's end.
        self.deferred: list[Iterable[bytes]] | None = None

    def frame(self, kind: str, **fields: Any) -> bytes:
        number = next(self.numbers)
        if self.deferred is None:
            return _frame(kind, fields, number)
        event = json_pieces({"type": kind, **fields, "sequence_number": number})
        self.deferred.append(chain([b"event: %b\ndata: " % kind.encode()], event, [b"\n\n"]))
        return b""


class ItemEvents:
    def __init__(self, item: Item, index: int, events: Events) -> None:
        self.item = item
        self._index = index
        self._events = events
        self._event = events.frame
        self._numbers = events.numbers
        self._stem, self._text_key = _TEXT_EVENTS[item.type]
        self._is_call = item.block.kind is Kind.CALL
        # A custom call's input is sent when the call has ended.
        self._holds_text = item.type == "custom_tool_call"
        self._quiet_since = monotonic()

        # The fields by which an event says what it belongs to.
        self._place: JsonObject = {"item_id": item.id, "output_index": index}
        self._summary_place = self._place | {"summary_index": 0}
        if not self._is_call:
            self._place["content_index"] = 0

        fields = dict(self._place)
        if item.type == "message":
            fields["logprobs"] = []
        self._delta_templates = [_delta_template(self._stem, fields)]
        if item.summarized:
            self._delta_templates.append(
                _delta_template("response.reasoning_summary_text", self._summary_place)
            )

    def opening(self) -> bytes:
        item = self.item
        written = item.written("in_progress")
        frames = self._event("response.output_item.added", output_index=self._index, item=written)
        if not self._is_call:
            frames += self._event("response.content_part.added", **self._place, part=item.part())
        if item.summarized:
            part = item.summary_part()
            frames += self._event("response.reasoning_summary_part.added", **self._summary_place, part=part)
        return frames

    def grow(self, text: str, entries: list[Entry] | None) -> bytes:
        block = self.item.block
        block.parts.append(text)
        if self.item.hidden:
            return b""
        if entries and block.kind is Kind.CONTENT:
            logprobs = self.item.add_logprobs(entries)
            return self._event("response.output_text.delta", **self._place, delta=text, logprobs=logprobs)
        return self._heartbeat() if self._holds_text else self._delta(text)

    def defer_if_long(self) -> None:
        if self.item.logprobs_bytes > _LONG_LOGPROBS_BYTES:
            self._events.deferred = self._events.deferred or []

    def closing(self, written: JsonObject) -> bytes:
        self.defer_if_long()
        frames = b""
        if not self._is_call:
            frames = self._close_parts(written)
        elif self.item.block.is_runnable:
            frames = self._close_call(written)
        elif self._holds_text:
            # Codex runs a call at its last event whatever its status. Only open JSON would stop it.
            return b""
        return frames + self._event("response.output_item.done", output_index=self._index, item=written)

    def _heartbeat(self) -> bytes:
        """An empty delta now and then, while the text is held."""
        if monotonic() - self._quiet_since < _MAX_QUIET_SECONDS:
            return b""
        self._quiet_since = monotonic()
        return self._event(f"{self._stem}.delta", **self._place, delta="")

    def _delta(self, text: str) -> bytes:
        frames = b""
        if text:
            for template in self._delta_templates:
                frames += template.fill_two(text, next(self._numbers))
        if self._events.deferred is None:
            return frames
        self._events.deferred.append([frames])
        return b""

    def _close_parts(self, written: JsonObject) -> bytes:
        (part,) = written["content"]
        text = {key: part[key] for key in ("text", "logprobs") if key in part}
        frames = self._event(f"{self._stem}.done", **self._place, **text)
        frames += self._event("response.content_part.done", **self._place, part=part)
        for summary in written.get("summary", ()):
            frames += self._event("response.reasoning_summary_text.done", **self._summary_place, **text)
            frames += self._event("response.reasoning_summary_part.done", **self._summary_place, part=summary)
        return frames

    def _close_call(self, written: JsonObject) -> bytes:
        frames = self._delta(written["input"]) if self._holds_text else b""
        whole = {key: written[key] for key in ("name", self._text_key)}
        return frames + self._event(f"{self._stem}.done", **self._place, **whole)


def _frame(kind: str, fields: JsonObject, number: object) -> bytes:
    return sse({"type": kind, **fields, "sequence_number": number}, kind)


def _delta_template(stem: str, fields: JsonObject) -> FrameTemplate:
    """Its holes are for the text and the event's number."""
    return FrameTemplate(_frame(f"{stem}.delta", fields | {"delta": HOLE}, HOLE))
