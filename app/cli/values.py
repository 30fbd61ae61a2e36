"""Values in vLLM's notations: numbers such as `100k`, and JSON objects given key by key."""

import json
import re
from decimal import Decimal
from typing import Any

from app.cli.options import Option
from app.json_types import JsonObject

# A small letter counts in thousands, and a capital in 1,024s.
_DECIMAL = re.compile(r"(\d+(?:\.\d+)?)([kmgt])")
_BINARY = re.compile(r"(\d+)([KMGT])")


def number_or_text(text: str) -> int | str:
    """The integer that `25.6k` or `32M` means. Any other text stays as it is."""
    if found := _DECIMAL.fullmatch(text.strip()):
        return int(Decimal(found[1]) * 1000 ** ("kmgt".index(found[2]) + 1))
    if found := _BINARY.fullmatch(text.strip()):
        return int(found[1]) * 1024 ** ("KMGT".index(found[2]) + 1)
    return text


def dotted_value(option: Option) -> Any:
    """What `--flag.key VALUE` puts at its key: JSON if it reads as that, or else a number or text."""
    (text,) = option.values
    if option.keys.endswith("+"):
        return text.split(",")
    try:
        return json.loads(text)
    except ValueError:
        return number_or_text(text)


def joined_object(dotted: list[Option]) -> JsonObject:
    """The object that the dotted uses of one flag make together."""
    joined: JsonObject = {}
    for option in dotted:
        nested = dotted_value(option)
        for key in reversed(option.keys.removesuffix("+").split(".")[1:]):
            nested = {key: nested}
        joined = _merged(joined, nested)
    return joined


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    if isinstance(old, list) and isinstance(new, list):
        return old + new
    return new
