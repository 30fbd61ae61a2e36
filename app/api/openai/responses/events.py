"""The events that carry one output item, from `output_item.added` to `output_item.done`."""

from itertools import count
from typing import Any

from app.api.openai.free_text import FreeText
from app.api.openai.responses.output import Item
from app.api.replies.encoder import sse
from app.api.replies.frame_template import HOLE, FrameTemplate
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


class Events:
    """Numbers the events of one stream."""

    def __init__(self) -> None:
        self.numbers = count()

    def frame(self, kind: str, **fields: Any) -> bytes:
        return _frame(kind, fields, next(self.numbers))


class ItemEvents:
    def __init__(self, item: Item, index: int, events: Events) -> None:
        self.item = item
        self._index = index
        self._event = events.frame
        self._numbers = events.numbers
        self._stem, self._text_key = _TEXT_EVENTS[item.type]
        self._is_call = item.block.kind is Kind.CALL
        self._free_text = FreeText() if item.type == "custom_tool_call" else None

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
            block.entries += entries
            logprobs = self.item.token_text.objects(entries)
            return self._event("response.output_text.delta", **self._place, delta=text, logprobs=logprobs)
        if self._free_text:
            text = self._free_text.feed(text)
        return self._delta(text)

    def closing(self, written: JsonObject) -> bytes:
        cut = written["status"] == "incomplete"
        frames = self._close_call(written, cut=cut) if self._is_call else self._close_parts(written)
        # Agents run a call at its last event whatever its status. Cut JSON won't parse, but cut text would.
        if cut and self._free_text:
            return frames
        return frames + self._event("response.output_item.done", output_index=self._index, item=written)

    def _delta(self, text: str) -> bytes:
        frames = b""
        if text:
            for template in self._delta_templates:
                frames += template.fill_two(text, next(self._numbers))
        return frames

    def _close_parts(self, written: JsonObject) -> bytes:
        (part,) = written["content"]
        text = {key: part[key] for key in ("text", "logprobs") if key in part}
        frames = self._event(f"{self._stem}.done", **self._place, **text)
        frames += self._event("response.content_part.done", **self._place, part=part)
        for summary in written.get("summary", ()):
            frames += self._event("response.reasoning_summary_text.done", **self._summary_place, **text)
            frames += self._event("response.reasoning_summary_part.done", **self._summary_place, part=summary)
        return frames

    def _close_call(self, written: JsonObject, *, cut: bool) -> bytes:
        frames = b""
        if self._free_text:
            frames = self._delta(self._free_text.finish())
        if not cut:
            whole = {key: written[key] for key in ("name", self._text_key)}
            frames += self._event(f"{self._stem}.done", **self._place, **whole)
        return frames


def _frame(kind: str, fields: JsonObject, number: object) -> bytes:
    return sse({"type": kind, **fields, "sequence_number": number}, kind)


def _delta_template(stem: str, fields: JsonObject) -> FrameTemplate:
    """Its holes are for the text and the event's number."""
    return FrameTemplate(_frame(f"{stem}.delta", fields | {"delta": HOLE}, HOLE))
