"""How to tell images, audio and files from text, in a part's type and inside a tool's JSON."""

import re
from collections.abc import Mapping
from typing import Any

from app.api.fields.values import first_string
from app.media.items import Medium

_MEDIUM_BY_WORD: dict[str, Medium] = {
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
# Where OpenAI, vLLM, Anthropic, MCP and transformers put a part's URL or base64, or an object that has it.
_SOURCE_KEYS = ("image_url", "audio_url", "video_url", "input_audio", "source", "image", "audio", "video")
_INNER_SOURCE_KEYS = ("url", "data")
_WORD = re.compile(r"[a-z]+")
_DATA_URL = re.compile(r"data:([^,]{0,200});base64,")
# Where Anthropic, OpenAI and MCP put an object's bytes, and where they say what the bytes are.
_BYTES_KEYS = frozenset({"data", "blob", "base64", "b64_json", "file_data"})
_TYPE_KEYS = ("media_type", "mediaType", "mime_type", "mimeType", "type")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]++={0,2}")
# A string that nothing declares to be bytes is taken for them only if no id or hash is as long.
_SHORTEST_UNDECLARED = 512


def medium_of(kind: str) -> Medium | None:
    """What a type names, be it a part's, such as `input_image`, or a MIME type."""
    for word in _WORD.findall(kind[:_LONGEST_TYPE]):
        if word in _MEDIUM_BY_WORD:
            return _MEDIUM_BY_WORD[word]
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


def is_mcp_media(part: Mapping[str, Any]) -> bool:
    """As an MCP server returns it, and as clients pass it on in a result."""
    return part["type"] in ("image", "audio") and isinstance(part.get("data"), str) and "mimeType" in part


def encoded_medium(text: str, key: str, holder: Mapping[str, Any]) -> Medium | None:
    """What a string in a tool's JSON encodes, if it is no text. It is the value of `key` in `holder`."""
    if url := _DATA_URL.match(text):
        return medium_of(url[1]) or "file"
    if key in _BYTES_KEYS and _BASE64.fullmatch(text) and (declared := _declared_medium(holder)):
        return declared
    if text and key.startswith("encrypted_"):
        return "data"
    if len(text) >= _SHORTEST_UNDECLARED and _BASE64.fullmatch(text) and _has_both_cases(text):
        return "data"
    return None


def _declared_medium(holder: Mapping[str, Any]) -> Medium | None:
    for key in _TYPE_KEYS:
        kind = holder.get(key)
        if isinstance(kind, str) and (medium := medium_of(kind)):
            return medium
    if holder.get("type") == "base64" or "blob" in holder:
        return "file"
    return None


def _has_both_cases(text: str) -> bool:
    """A long number, a hex dump or a DNA sequence has base64's letters too, but of one case at most."""
    return text not in (text.lower(), text.upper())
