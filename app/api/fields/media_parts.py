"""Tell images, audio and files from text, in a part's type and inside a tool's JSON.

A tool's JSON is the client's data. A string in it counts as media only if something declares it so, or if it
decodes to a file of a known format. Neither its key nor its letters are enough: a hash, a token or a DNA
sequence looks like base64 too.
"""

import re
from base64 import b64decode
from collections.abc import Mapping
from typing import Any

from app.json_types import JsonObject, first_string
from app.media.media_items import Modality

_MODALITY_BY_WORD: dict[str, Modality] = {
    "image": "image",
    "screenshot": "image",
    "audio": "audio",
    "video": "video",
    "file": "file",
    "document": "file",
    "pdf": "file",
    "upload": "file",
}
_LONGEST_TYPE = 64
_WORD = re.compile(r"[a-z]+")

# Where OpenAI, vLLM, Anthropic, MCP and transformers put a part's URL or base64, or an object that has it.
_SOURCE_KEYS = ("image_url", "audio_url", "video_url", "input_audio", "source", "image", "audio", "video")
_INNER_SOURCE_KEYS = ("url", "data")
_FILE_KEYS = ("file_data", "file_id", "file_url")
_MIME_KEYS = ("media_type", "mediaType", "mime_type", "mimeType")
# The keys of a media part that say how to read it, and nothing about what it shows.
_OPTION_KEYS = frozenset({"type", "detail", "format", "uuid", "citations", "transformations", *_MIME_KEYS})
# The types that only a protocol's part has, each with the keys that may hold its payload.
_PAYLOAD_KEYS = {
    "image_url": ("image_url",),
    "audio_url": ("audio_url",),
    "video_url": ("video_url",),
    "input_audio": ("input_audio",),
    "input_image": ("image_url", "file_id"),
    "computer_screenshot": ("image_url", "file_id"),
    "input_file": _FILE_KEYS,
}
# The types that a tool's own data has too, as a directory's entry or a search hit may.
_COMMON_TYPES = ("image", "audio", "video", "file", "document")
# The key of the payload in Anthropic's `source`, by its type.
_ANTHROPIC_SOURCES = (("base64", "data"), ("url", "url"), ("file", "file_id"))

_DATA_URL = re.compile(r"data:([^,]{0,200});base64,")
# A match holds the interpreter's lock, so a long string takes several.
_BASE64_LETTERS = re.compile(r"[A-Za-z0-9+/_\r\n-]{1,1000000}+")
_BASE64_END = re.compile(r"={0,2}\s{0,1000000}+")
_MEDIA_MIME = re.compile(r"(image|audio|video)/|application/pdf")
# Where Anthropic, OpenAI and MCP put an object's bytes.
_BYTES_KEYS = frozenset({"data", "blob", "base64", "b64_json", "file_data"})
# How the files of each modality begin.
_SIGNATURES: dict[Modality, re.Pattern[bytes]] = {
    "image": re.compile(rb"\x89PNG\r\n|\xff\xd8\xff[\xc0-\xfe]|GIF8[79]a|RIFF....WEBP", re.DOTALL),
    "audio": re.compile(rb"RIFF....WAVE|ID3[\x02-\x04]\x00|OggS\x00|fLaC", re.DOTALL),
    "video": re.compile(rb"\x00...ftyp|\x1a\x45\xdf\xa3", re.DOTALL),
    "file": re.compile(rb"%PDF-|PK\x03\x04"),
}
_SIGNATURE_LETTERS = re.compile(r"[A-Za-z0-9+/]{8}(?:[A-Za-z0-9+/]{8})?")
# Under any other key, a shorter string costs the prompt little, and might begin like a file by chance.
_SHORTEST_FILE = 64
# What only Anthropic or OpenAI can decrypt, by the type of the object that they put it in.
_ENCRYPTED_KEYS = {
    "web_search_result": "encrypted_content",
    "web_search_result_location": "encrypted_index",
    "encrypted_code_execution_result": "encrypted_stdout",
    "advisor_redacted_result": "encrypted_content",
    "encrypted_content": "encrypted_content",
}


def modality_of(kind: str) -> Modality | None:
    """The modality that a type names, be it a part's, such as `input_image`, or a MIME type."""
    for word in _WORD.findall(kind[:_LONGEST_TYPE]):
        if word in _MODALITY_BY_WORD:
            return _MODALITY_BY_WORD[word]
    return None


def source_of(part: Mapping[str, Any]) -> str:
    """The URL or the base64 of a media part. One that names a stored file has none."""
    for holder in (*map(part.get, _SOURCE_KEYS), part):
        if isinstance(holder, str) and holder:
            return holder
        if isinstance(holder, dict) and (source := first_string(holder, *_INNER_SOURCE_KEYS)):
            return source
    return ""


def asks_low_detail(part: Mapping[str, Any]) -> bool:
    holder = part.get("image_url")
    return (holder if isinstance(holder, dict) else part).get("detail") == "low"


def split_media(member: JsonObject) -> tuple[JsonObject, JsonObject] | None:
    """Split a typed member of a tool's result into a media part and its other keys. None: it has no media."""
    path = _payload_path(member)
    return _split_at(member, path) if path else None


def _split_at(holder: JsonObject, path: tuple[str, ...]) -> tuple[JsonObject, JsonObject]:
    key = path[0]
    part = {name: value for name, value in holder.items() if name == key or name in _OPTION_KEYS}
    rest = {name: value for name, value in holder.items() if name not in part and value is not None}
    if path[1:]:
        part[key], inner_rest = _split_at(holder[key], path[1:])
        if inner_rest:
            rest[key] = inner_rest
    return part, rest


def _payload_path(member: JsonObject) -> tuple[str, ...]:
    """The keys that lead to a media part's bytes, URL or file id. There are none if it is no such part."""
    kind = member["type"]
    for key in _PAYLOAD_KEYS.get(kind, ()):
        if isinstance(member.get(key), str):
            return (key,)
        if inner := _inner_key(member.get(key), _INNER_SOURCE_KEYS):
            return key, inner
    if kind not in _COMMON_TYPES:
        return ()
    for source_type, key in _ANTHROPIC_SOURCES:
        if _inner_key(member.get("source"), (key,)) and member["source"].get("type") == source_type:
            return "source", key
    if kind == "file" and (inner := _inner_key(member.get("file"), _FILE_KEYS)):
        return "file", inner
    for key in (kind, *_INNER_SOURCE_KEYS):
        if (text := first_string(member, key)) and encoded_modality(text, key, member):
            return (key,)
    return ()


def _inner_key(holder: object, keys: tuple[str, ...]) -> str | None:
    """The first of these keys under which `holder` has a string, if it is an object."""
    if not isinstance(holder, dict):
        return None
    return next((key for key in keys if isinstance(holder.get(key), str)), None)


def encoded_modality(text: str, key: str, holder: Mapping[str, Any]) -> Modality | None:
    """What a string in a tool's JSON encodes, if it is no text. It is the value of `key` in `holder`."""
    if url := _DATA_URL.match(text):
        return (modality_of(url[1]) or "file") if _is_base64(text, url.end()) else None
    if (
        text
        and key.startswith("encrypted_")
        and _ENCRYPTED_KEYS.get(first_string(holder, "type") or "") == key
    ):
        return "data"
    modality = None
    if key in _BYTES_KEYS:
        modality = _declared_modality(key, holder) or _modality_by_signature(text)
    elif len(text) >= _SHORTEST_FILE:
        modality = _modality_by_signature(text)
    return modality if modality and _is_base64(text) else None


def _is_base64(text: str, start: int = 0) -> bool:
    end = start
    while letters := _BASE64_LETTERS.match(text, end):
        end = letters.end()
    return end > start and _BASE64_END.fullmatch(text, end) is not None


def _declared_modality(key: str, holder: Mapping[str, Any]) -> Modality | None:
    """What a MIME type beside the bytes says. The `blob` of MCP's resource is a file of any type."""
    mime = first_string(holder, *_MIME_KEYS) or ""
    if _MEDIA_MIME.match(mime):
        return modality_of(mime)
    if key == "blob" and ("/" in mime or "uri" in holder):
        return "file"
    if "/" in mime and holder.get("type") == "base64":
        return "file"
    return None


def _modality_by_signature(text: str) -> Modality | None:
    letters = _SIGNATURE_LETTERS.match(text)
    start = b64decode(letters[0]) if letters else b""
    return next((modality for modality, signature in _SIGNATURES.items() if signature.match(start)), None)
