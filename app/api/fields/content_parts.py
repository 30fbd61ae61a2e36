"""The content of a history, read in one way for every protocol.

Clients resend their history, so one refused part would end a conversation for good. What the model can't
take therefore becomes its text, or a note that says what was left out, and is reported. The exception is
what the user has just attached, since an answer that ignores it is of no use: see `just_attached`.
What becomes of media depends on the model, and is left to `app/generation/attachments.py`.

A tool's result may be parts or any JSON of the tool's own. Only what `is_part` accepts is read as a part
there, and the rest reaches the model as that JSON.

`where` is always a value's place in the request, as the client wrote it, for an error to name.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from app.api import limits
from app.api.fields import media_parts as media
from app.api.fields.request_body import quoted
from app.decoding import too_heavy, weight_of
from app.errors import ApiError
from app.json_types import JsonObject, json_text
from app.media.media_items import Modality, note_for
from app.prompt import Content, MediaPart, Message, Part, TextPart, just_attached, text_of

# The key that holds the text, by the type of a part.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "summary_text": "text",
    "refusal": "refusal",
    "tool_reference": "tool_name",
}
# Where a part or an item of unknown type may have its text.
_LIKELY_TEXT_KEYS = ("text", "content", "message", "summary", "output", "result", "value")
# Keys of a part that are meant for the server.
_CACHE_KEYS = ("cache_control", "prompt_cache_breakpoint")
# Keys that the SDKs and MCP write on every text part, mostly with nothing in them.
_ANNOTATION_KEYS = ("annotations", "citations", "logprobs", "_meta", "meta")


class _MalformedPart(TextPart, frozen=True):
    """The text that stands for a part that can't be read. If the user has just sent it, it is refused."""

    param: str
    problem: str


class ContentReader:
    """Turns the content of one request into parts, and notes what the model could not be given."""

    def __init__(self) -> None:
        # What the model could not take, in the form of `Task.adjusted`.
        self.adjusted: dict[str, object] = {}
        self.has_media = False
        # The ids of the calls that a compaction stands for.
        self.compacted_call_ids: frozenset[str] = frozenset()
        self._parts_read = 0
        self._arguments_weight = 0

    def copy(self) -> "ContentReader":
        reader = ContentReader()
        reader.add(self, "")
        return reader

    def add(self, other: "ContentReader", where: str) -> None:
        """Take on the notes and counts of `other`, as if this reader had read what that one has."""
        self.adjusted |= other.adjusted
        self.has_media |= other.has_media
        self._count_parts(other._parts_read, where)
        self._weigh_arguments(other._arguments_weight)

    def content(self, given: Any, where: str) -> Content:
        """Read a message's content. A string stays a string. Anything else is read as parts."""
        if given is None:
            return ""
        if isinstance(given, str):
            return given
        return self.parts(given, where)

    def text(self, given: Any, where: str) -> str:
        """Read content for a place that holds only text, such as reasoning."""
        return self._only_text(self.content(given, where))

    def parts(self, given: Any, where: str) -> list[Part]:
        """Read a string, a part or a list of them, as one part at least."""
        if isinstance(given, dict):
            return self._part(given, where)
        if isinstance(given, str):
            return [TextPart(given)]
        if given is None or given == []:
            return [TextPart("")]
        if not isinstance(given, list):
            raise ApiError(f"{where} must be a string or a list of parts.", param=where)
        self._count_list(given, where)
        parts = []
        for at, member in enumerate(given):
            parts += self.parts(member, f"{where}[{at}]")
        return parts

    def result(self, given: Any, where: str) -> Content:
        """Read a tool's result: text, parts, or whatever JSON the tool returned."""
        if given is None or given == []:
            return ""
        if isinstance(given, str):
            return given
        listed = isinstance(given, list)
        members = [_without_null_text(member) for member in (given if listed else [given])]
        are_parts = [is_part(member) for member in members]
        if all(are_parts):
            self._count_list(members, where)
        elif any(_has_type(member) and not fits for member, fits in zip(members, are_parts, strict=True)):
            # It may have been meant as a part.
            self.adjusted["history.other"] = "text"
        if not any(are_parts) or len(members) > limits.MAX_PARTS:
            return self.json(members if listed else members[0])

        parts: list[Part] = []
        for fits, run in groupby(range(len(members)), are_parts.__getitem__):
            if fits:
                for at in run:
                    parts += self._result_part(members[at], f"{where}[{at}]" if listed else where)
            else:
                data = [members[at] for at in run]
                parts.append(TextPart(self.json(data if len(data) > 1 else data[0])))
        # Some templates put nothing between two parts.
        return parts if all(are_parts) else as_lines([parts])

    def arguments(self, given: Any) -> Any:
        """Weigh a past call's arguments, and return them. JSON in a string escapes the body's limit."""
        if isinstance(given, str):
            self._weigh_arguments(weight_of(given.encode()))
        return given

    def json(self, value: Any) -> str:
        """A string as it is, and any other value as JSON, with a note in place of any encoded bytes."""
        if isinstance(value, str):
            return value
        return json_text(self.without_bytes(value))

    def without_bytes(self, value: Any) -> Any:
        """JSON data with a note in place of each string that encodes a file."""
        return self._without_bytes(value, "", {})

    def unknown(self, given: Mapping[str, Any]) -> list[Part]:
        """Find the text in a part, block or item of an unknown type, or give a note in its place."""
        self.adjusted["history.other"] = "text"
        for key in _LIKELY_TEXT_KEYS:
            if value := given.get(key):
                if isinstance(value, str):
                    return [TextPart(self._without_bytes(value, key, given))]
                return [TextPart(self._only_text(self.result(value, key)))]
        return [TextPart(f"[Content of the type {quoted(str(given.get('type')))} was left out.]")]

    def left_out(self, modality: Modality) -> str:
        """Report that media were left out, and return the note that stands for them."""
        self.adjusted[f"history.{modality}"] = "omitted"
        return note_for(modality)

    def attachment(self, modality: Modality, part: Mapping[str, Any], where: str) -> Part:
        """Make the part for an image, a sound, a video or a file."""
        self.has_media = True
        kind = part["type"][: limits.MAX_NAME_LENGTH]
        return MediaPart(
            note_for(modality), modality, media.source_of(part), kind, where, media.asks_low_detail(part)
        )

    def _count_list(self, parts: list[Any], where: str) -> None:
        check_part_count(parts, where)
        self._count_parts(len(parts), where)

    def _count_parts(self, count: int, where: str) -> None:
        """Count parts against the limit. Validation has not seen the lists that are inside parts."""
        self._parts_read += count
        if self._parts_read > limits.MAX_MEMBERS:
            raise ApiError(f"A history takes at most {limits.MAX_MEMBERS} parts.", param=where)

    def _weigh_arguments(self, weight: int) -> None:
        self._arguments_weight += weight
        if self._arguments_weight > limits.MAX_ARGUMENTS_WEIGHT:
            raise too_heavy("The arguments of past calls have", limits.MAX_ARGUMENTS_WEIGHT)

    def _only_text(self, content: Content) -> str:
        if isinstance(content, list):
            for part in content:
                if isinstance(part, MediaPart):
                    self.left_out(part.modality)
        return text_of(content)

    def _result_part(self, member: JsonObject, where: str) -> list[Part]:
        """Read a part of a tool's result. Any data beside media, such as a caption, follows it as JSON."""
        if not (split := media.split_media(member)):
            return self._part(member, where)
        part, rest = split
        parts = self._part(part, where)
        if data := _data_in(rest):
            parts.append(TextPart(self.json(data)))
        return parts

    def _part(self, part: Mapping[str, Any], where: str) -> list[Part]:
        kind = part.get("type")
        if kind is None:
            kind = "text"
        if not isinstance(kind, str):
            return self._malformed(part, where, "has a type that is no string, and only text is supported.")
        if kind in _TEXT_KEYS:
            key = _TEXT_KEYS[kind]
            if isinstance(part.get(key), str):
                return [TextPart(part[key])]
            return self._malformed(part, f"{where}.{key}", "is needed, as a string: only text is supported.")
        if kind == "search_result":
            return self._fields(part, ("title", "source", "content"), where)
        if kind == "document" and (text_key := _document_text_key(part)):
            text = self.parts(part["source"].get(text_key), f"{where}.source.{text_key}")
            return self._fields(part, ("title", "context"), where) + text
        if kind == "compaction" and isinstance(part.get("content"), str):
            return [TextPart(part["content"])]
        if modality := media.modality_of(kind):
            return [self.attachment(modality, part, where)]
        return self.unknown(part)

    def _fields(self, part: Mapping[str, Any], keys: Sequence[str], where: str) -> list[Part]:
        parts = []
        for key in keys:
            if part.get(key):
                parts += self.parts(part[key], f"{where}.{key}")
        return parts

    def _malformed(self, part: Mapping[str, Any], param: str, problem: str) -> list[Part]:
        self.adjusted["history.other"] = "text"
        fields = {key: value for key, value in part.items() if key != "type" and value is not None}
        return [_MalformedPart(self.json(fields) if fields else "", param, problem)]

    def _without_bytes(self, value: Any, key: str, holder: Mapping[str, Any]) -> Any:
        if isinstance(value, dict):
            return {name: self._without_bytes(member, name, value) for name, member in value.items()}
        if isinstance(value, list):
            return [self._without_bytes(member, "", {}) for member in value]
        if isinstance(value, str) and (modality := media.encoded_modality(value, key, holder)):
            return self.left_out(modality)
        return value


def check_part_count(parts: list[Any], where: str) -> None:
    if len(parts) > limits.MAX_PARTS:
        raise ApiError(f"{where} has more than {limits.MAX_PARTS} parts.", param=where)


def refuse_malformed(messages: Sequence[Message], *, prefilled: bool = False) -> None:
    """Raise a 400 if the user has just sent a part that can't be read."""
    for part in just_attached(messages, prefilled=prefilled):
        if isinstance(part, _MalformedPart):
            raise ApiError(f"{part.param} {part.problem}", param=part.param)


def as_lines(contents: Sequence[Content], separator: str = "\n") -> Content:
    """Join contents into one text, or into a list of parts if there are media among them."""
    parts: list[Part] = []
    for content in contents:
        parts += [TextPart(content)] if isinstance(content, str) else content
    if any(isinstance(part, MediaPart) for part in parts):
        return parts
    return separator.join(map(text_of, contents))


def _document_text_key(document: Mapping[str, Any]) -> str | None:
    """The key of its `source` that holds the text. None for a PDF, a URL or a stored file."""
    source = document.get("source")
    if not isinstance(source, dict):
        return None
    if source.get("type") == "text":
        return "data"
    if source.get("type") == "content":
        return "content"
    return None


def is_part(value: Any) -> bool:
    """Whether a member of a tool's result is a content part, and not the tool's own JSON.

    A `type` alone doesn't tell, since a directory's entry or a search hit has one too. A media part must have
    its payload. Any other must have the fields of its type, and no further data that reading it would lose.
    """
    if not isinstance(value, dict) or not isinstance(kind := value.get("type"), str):
        return False
    if kind in _TEXT_KEYS:
        return isinstance(value.get(_TEXT_KEYS[kind]), str) and not _data_in(value, "type", _TEXT_KEYS[kind])
    if kind == "search_result":
        return _has_only(value, ("title", "source"), "content") and _is_content(value.get("content"))
    if kind == "document" and (key := _document_text_key(value)):
        source = value["source"]
        fits = _has_only(value, ("title", "context"), "source") and _has_only(source, ("media_type",), key)
        return fits and _is_content(source.get(key))
    return media.split_media(value) is not None


def _without_null_text(member: Any) -> Any:
    """Drop a text part's null text. Any other null in a result is data."""
    return {"type": "text"} if member == {"type": "text", "text": None} else member


def _has_type(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("type"))


def _is_content(value: Any) -> bool:
    """Whether this is what a document or a search result holds: text, or a list of parts."""
    return isinstance(value, str) or (isinstance(value, list) and all(map(is_part, value)))


def _has_only(block: JsonObject, labels: Sequence[str], body: str) -> bool:
    """Whether a block has nothing but its body, these optional strings, and Anthropic's switch for citing."""
    data = _data_in(block, "type", body)
    if data.get("citations") in ({"enabled": True}, {"enabled": False}):
        del data["citations"]
    return all(key in labels and isinstance(value, str) for key, value in data.items())


def _data_in(part: JsonObject, *own_keys: str) -> JsonObject:
    """The members of a part that say something, beside those under its own keys."""
    return {
        key: value
        for key, value in part.items()
        if key not in own_keys and key not in _CACHE_KEYS
        if value is not None and (value or key not in _ANNOTATION_KEYS)
    }
