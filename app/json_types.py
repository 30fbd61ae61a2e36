"""The name for decoded JSON, and a measure of how many values a JSON text holds."""

from typing import Any

JsonObject = dict[str, Any]


def count_marks(data: bytes) -> int:
    """Brackets and commas, in strings too. A JSON text holds at most one value more than it has of these."""
    return data.count(b"[") + data.count(b"{") + data.count(b",")
