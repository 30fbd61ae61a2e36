"""Turns the bytes that clients and operators send into text and JSON values.

Byte-order marks and halves of surrogate pairs are dealt with here, so no string further in has either.

A JSON decoder keeps the interpreter's lock until it is done, so every stream stands still meanwhile, and a
value takes up to 50 times the memory of its text. So a body is weighed first, and refused if it would take
too much of either. Each pass before the decoder goes slice by slice, so the event loop can run in between.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, compress, islice
from typing import Any

import msgspec

from app.errors import ApiError
from app.json_types import JsonObject, count_marks
from app.work import checkpoint

MAX_JSON_DEPTH = 64
# In the units of `weight_of`: the ids of a million tokens, and the other fields.
MAX_JSON_WEIGHT = 2**20 + 2**16
# Under the default --max-body-bytes. It grows with that flag.
MAX_UNICODE_BYTES = 12 * 2**20
MAX_LONE_SURROGATES = 2**16

_BYTE_ORDER_MARK = "\ufeff"

# Up to this size only a text's number of values can make it costly, and counting its commas is far quicker.
_SMALL_BYTES = 2**21
_SLICE_BYTES = 2**18
# The unit of weight is the time of a short number, about 50 ns.
_OBJECT_WEIGHT = 4
_ESCAPES_PER_UNIT = 8
# Each digit of such a number is a unit, since its time grows with the square of its length.
_LONG_NUMBER = b"0" * 16
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)

_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_MAY_BE_SURROGATE = re.compile(rb"\\u[dD]")
# A high half with no low one after it, or a low half that is not the end of a pair.
# Both branches share their first letters, which lets the search skip to those.
_LONE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!%b)|[c-fC-F][0-9a-fA-F]{2}(?<!%b%b))" % (_LOW, _HIGH, _LOW)
)
_PAIR_BYTES = 12
# Slower than cutting at a fixed place, so it is used only where that place is near an escape.
_WHOLE_ESCAPES = re.compile(
    rb"(?:[^\\]{1,128}+|%b%b|\\u[0-9a-fA-F]{4}|\\.?){1,2048}+" % (_HIGH, _LOW), re.DOTALL
)
_BACKSLASH = b"\\"
_ESCAPED_BACKSLASH = b"\\\\"
# UTF-8 never holds this byte.
_PLACEHOLDER = b"\xff"

_CONTAINERS = frozenset({dict, list})
# One call on more would keep the interpreter's lock for long.
_VALUES_AT_ONCE = 2**16


class UndecodableBody(ApiError):
    """The body's bytes can't be decoded as JSON at all."""


def normalize_text(text: str) -> str:
    """A file's text without what an editor on Windows adds: a byte-order mark, and CR before each LF."""
    return text.removeprefix(_BYTE_ORDER_MARK).replace("\r\n", "\n")


def normalize_json(data: bytes) -> bytes:
    """A body without its byte-order mark, and with U+FFFD for each half of a surrogate pair."""
    return _without_lone_surrogates(data.removeprefix(_BYTE_ORDER_MARK.encode()), MAX_LONE_SURROGATES)


def decode_body(data: bytes) -> JsonObject:
    """Decode a body that has passed `check_weight` and `normalize_json`. Raises a 400 if it is no object."""
    try:
        value = msgspec.json.decode(data)
    except RecursionError:
        raise _too_deep() from None
    except UnicodeDecodeError:
        raise UndecodableBody("The request body is not UTF-8 text.") from None
    except msgspec.DecodeError as error:
        raise UndecodableBody(f"The request body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError("The request body must be a JSON object.")
    return value


def decode_arguments(text: str) -> JsonObject | None:
    """Decode the arguments of a past call. None if they are no JSON object, or are nested too deeply.

    A model wrote them, so this takes Python's decoder, which allows NaN and line breaks inside strings.
    """
    try:
        values = json.loads(_without_lone_surrogates(text.encode()).decode(), strict=False)
    except (ValueError, RecursionError):
        return None
    return values if isinstance(values, dict) and not _is_too_deep(values) else None


def check_depth(body: JsonObject) -> None:
    """Raise a 400 if a decoded body is nested more than `MAX_JSON_DEPTH` levels deep."""
    if _is_too_deep(body):
        raise _too_deep()


def check_weight(data: bytes, max_body_bytes: int = 0) -> None:
    """Raise a 413 if a request's body is too costly to decode."""
    if len(data) <= _SMALL_BYTES and count_marks(data) * 2 * _OBJECT_WEIGHT <= MAX_JSON_WEIGHT:
        return
    if weight_of(data) > MAX_JSON_WEIGHT:
        raise too_heavy("The request body has", MAX_JSON_WEIGHT)
    limit = max(MAX_UNICODE_BYTES, max_body_bytes * 3 // 8)
    if len(data) > limit and _unicode_bytes(data) > limit:
        message = f"The request's texts that are not plain ASCII exceed {limit} bytes (--max-body-bytes)."
        raise ApiError(message, code="request_too_large", status=413)


def weight_of(data: bytes) -> int:
    """What a JSON text costs to decode, in short numbers. Counting stops soon after `MAX_JSON_WEIGHT`."""
    weight, is_in_string = 0, False
    for piece in _slices(data):
        parts = _cut_at_quotes(piece)
        markup = b"".join(parts[is_in_string::2])
        objects = (len(parts) - is_in_string) // 2 + markup.count(b"[") + markup.count(b"{")
        is_in_string ^= len(parts) % 2 == 0
        digits = markup.translate(_DIGITS_AS_ZEROS).count(_LONG_NUMBER) * len(_LONG_NUMBER)
        escapes = piece.count(_BACKSLASH) // _ESCAPES_PER_UNIT if _BACKSLASH in piece else 0
        # A comma or a colon has counted each value and key once already.
        weight += markup.count(b",") + markup.count(b":") + objects * (_OBJECT_WEIGHT - 1) + digits + escapes
        if weight > MAX_JSON_WEIGHT:
            break
    return weight


def too_heavy(subject: str, limit: int) -> ApiError:
    """The 413 for JSON that weighs more than `limit`. `subject` begins its message."""
    message = (
        f"{subject} more than {limit} values. "
        "A string, key, list or object counts as four, and eight backslashes as one."
    )
    return ApiError(message, code="request_too_large", status=413)


def _without_lone_surrogates(data: bytes, max_count: int | None = None) -> bytes:
    """Replace each escape of half a surrogate pair in a JSON text with that of U+FFFD.

    Clients that cut strings by UTF-16 units send such escapes, and UTF-8 has no bytes for them.
    """
    # Fast path: this search takes a fifth of the time of what follows, and few texts have such an escape.
    if not any(map(_MAY_BE_SURROGATE.search, _slices(data))) or _PLACEHOLDER in data:
        return data
    pieces, total = [], 0
    for piece in _slices(data):
        # In `\\ud83d` the backslash is text and begins no escape, so escaped backslashes are hidden first.
        piece, count = _LONE.subn(rb"\\ufffd", piece.replace(_ESCAPED_BACKSLASH, _PLACEHOLDER))
        pieces.append(piece.replace(_PLACEHOLDER, _ESCAPED_BACKSLASH))
        total += count
        if max_count is not None and total > max_count:
            raise ApiError(f"The request body has more than {max_count} halves of surrogate pairs.")
    return b"".join(pieces)


def _is_too_deep(value: JsonObject) -> bool:
    """Go down one level at a time, with no Python step for a value that is not a container."""
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        rest = chain.from_iterable([each.values() if type(each) is dict else each for each in level])
        level = []
        while members := list(islice(rest, _VALUES_AT_ONCE)):
            level += compress(members, map(_CONTAINERS.__contains__, map(type, members)))
        if not level:
            return False
    return True


def _too_deep() -> ApiError:
    return ApiError(f"The request body is nested more than {MAX_JSON_DEPTH} levels deep.")


def _unicode_bytes(data: bytes) -> int:
    """The length of the strings that have a character outside ASCII, with a `\\u` escape as one byte.

    One such character can make each of a Python string's characters take four bytes. Base64 has none.
    """
    total, length, is_ascii, is_in_string = 0, 0, True, False
    for piece in _slices(data):
        for at, part in enumerate(_cut_at_quotes(piece)):
            if at:
                total += 0 if is_ascii else length
                length, is_ascii, is_in_string = 0, True, not is_in_string
            if is_in_string:
                escapes = part.count(b"\\u")
                length += len(part) - 5 * escapes
                is_ascii = is_ascii and not escapes and part.isascii()
    return total


def _slices(data: bytes) -> Iterator[bytes]:
    """Cut a JSON text into slices. None ends inside an escape, or between the halves of a surrogate pair."""
    start = 0
    while start < len(data):
        checkpoint()
        end = start + _SLICE_BYTES
        if _BACKSLASH in data[end - _PAIR_BYTES : end] and (match := _WHOLE_ESCAPES.match(data, start)):
            end = match.end()
        yield data[start:end]
        start = end


def _cut_at_quotes(piece: bytes) -> list[bytes]:
    """Split a slice at its unescaped quotes. The parts lie inside and outside strings by turns."""
    if _BACKSLASH in piece:
        piece = piece.replace(_ESCAPED_BACKSLASH, b"_").replace(b'\\"', b"_")
    return piece.split(b'"')
