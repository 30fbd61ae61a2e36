"""The events that carry one output item, from `output_item.added` to `output_item.done`."""

from collections.abc import Iterable
from itertools import chain, count
from time import monotonic
from typing import Any

from app.api.replies.encoder import sse
from app.api.replies.frame_template import HOLE, FrameTemplate
from app.api.replies.large_json import json_pieces
from app.api.responses.output import Item
from app.json_types import JsonObject
from logprobs import Entry
from parsers import Kind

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
