"""The name for decoded JSON, and a measure of how many values a JSON text holds."""

from collections.abc import Mapping
from typing import Any

import msgspec

JsonObject = dict[str, Any]


def count_marks(data: bytes) -> int:
    """Brackets and commas, in strings too. A JSON text holds at most one value more than it has of these."""
    return data.count(b"[") + data.count(b"{") + data.count(b",")


def json_text(value: Any) -> str:
    """A string as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return msgspec.json.encode(value).decode()


def first_string(item: Mapping[str, Any], *keys: str) -> str | None:
    """The first of these fields that has text."""
    for key in keys:
        value = item.get(key)
        if value and isinstance(value, str):
            return value
    return None
