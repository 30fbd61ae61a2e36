"""The type of a decoded JSON object, and small helpers for JSON data. It imports nothing of ours."""

from collections.abc import Mapping
from typing import Any

import msgspec

JsonObject = dict[str, Any]


def count_marks(data: bytes) -> int:
    """Count a JSON text's brackets and commas, in strings too. It has at most one value more than that."""
    return data.count(b"[") + data.count(b"{") + data.count(b",")


def json_text(value: Any) -> str:
    """A string as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return msgspec.json.encode(value).decode()


def first_string(item: Mapping[str, Any], *keys: str) -> str | None:
    """The value of the first of these keys that holds text."""
    for key in keys:
        value = item.get(key)
        if value and isinstance(value, str):
            return value
    return None
