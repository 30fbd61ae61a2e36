"""The events that carry one output item, from `output_item.added` to `output_item.done`."""

from itertools import count
from typing import Any

from app.api.encoder import encode, sse
from app.api.responses.free_text import FreeText
from app.api.responses.output import Item
from app.api.turns import Json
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

    def __call__(self, kind: str, **fields: Any) -> bytes:
        return sse({"type": kind, **fields, "sequence_number": next(self.numbers)}, kind)


class ItemEvents:
    def __init__(self, item: Item, index: int, event: Events) -> None:
        self.item = item
        self._index, self._event, self._numbers = index, event, event.numbers
        self._stem, self._key = _TEXT_EVENTS[item.type]
        self._is_call = item.block.kind is Kind.CALL
        self._free_text = FreeText() if item.type == "custom_tool_call" else None
        place = {"item_id": item.id, "output_index": index}
        self._place = place if self._is_call else place | {"content_index": 0}
        self._mold = _mold(self._stem, self._place | ({"logprobs": []} if item.type == "message" else {}))
        self._summary_place = place | {"summary_index": 0}
        self._summary_mold = item.summarized and _mold("response.reasoning_summary_text", self._summary_place)

    def opening(self) -> bytes:
        item, event = self.item, self._event
        frames = event(
            "response.output_item.added", output_index=self._index, item=item.written("in_progress")
        )
        if not self._is_call:
            frames += event("response.content_part.added", **self._place, part=item.part())
        if item.summarized:
            part = item.summary_part()
            frames += event("response.reasoning_summary_part.added", **self._summary_place, part=part)
        return frames

    def grow(self, text: str, entries: list[Entry] | None) -> bytes:
        block = self.item.block
        block.parts.append(text)
        if entries and block.kind is Kind.CONTENT:
            block.entries += entries
            logprobs = self.item.speller.objects(entries)
            return self._event("response.output_text.delta", **self._place, delta=text, logprobs=logprobs)
        if self._free_text:
            text = self._free_text.feed(text)
        if not text:
            return b""
        frames = self._mold % (encode(text), next(self._numbers))
        if self._summary_mold:
            frames += self._summary_mold % (encode(text), next(self._numbers))
        return frames

    def closing(self, written: Json) -> bytes:
        cut = written["status"] == "incomplete"
        frames = self._close_call(written, cut) if self._is_call else self._close_parts(written)
        # Agents run a call at this event whatever its status. Cut JSON won't parse, but cut text would run.
        if cut and self._free_text:
            return frames
        return frames + self._event("response.output_item.done", output_index=self._index, item=written)

    def _close_parts(self, written: Json) -> bytes:
        event, (part,) = self._event, written["content"]
        text = {key: part[key] for key in ("text", "logprobs") if key in part}
        frames = event(f"{self._stem}.done", **self._place, **text)
        frames += event("response.content_part.done", **self._place, part=part)
        for summary in written.get("summary", ()):
            frames += event("response.reasoning_summary_text.done", **self._summary_place, **text)
            frames += event("response.reasoning_summary_part.done", **self._summary_place, part=summary)
        return frames

    def _close_call(self, written: Json, cut: bool) -> bytes:
        rest = self._free_text.finish() if self._free_text else ""
        frames = self._mold % (encode(rest), next(self._numbers)) if rest else b""
        if cut:
            return frames
        whole = {key: written[key] for key in ("name", self._key)}
        return frames + self._event(f"{self._stem}.done", **self._place, **whole)


def _mold(stem: str, fields: Json) -> bytes:
    """A delta's frame, with holes for its text and its number."""
    frame = sse({"type": f"{stem}.delta", **fields}, f"{stem}.delta")
    return frame.removesuffix(b"}\n\n") + b',"delta":%b,"sequence_number":%d}\n\n'
