"""From a body's bytes to its pydantic model, or to an error that says what is wrong with them.

A decoder keeps the interpreter's lock until it is done, so every stream stands still meanwhile, and a value
takes up to 50 times the memory of its text. A text that would take too much of either is refused. All here
goes through it slice by slice, which lets the event loop run in between.
"""

import re
from collections.abc import Iterator
from itertools import chain, compress, islice
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from app.api.limits import MAX_JSON_DEPTH, MAX_JSON_WEIGHT, MAX_LONE_SURROGATES, MAX_UNICODE_BYTES
from app.errors import ApiError
from app.json_types import count_marks
from app.work import checkpoint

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
# A high half with no low one after it, or a low half that is not the end of a pair.
_LONE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_PAIR_BYTES = 12
# Slower than cutting at a fixed place, so it is used only where that place is near an escape.
_WHOLE_ESCAPES = re.compile(
    rb"(?:[^\\]{1,128}+|%b%b|\\u[0-9a-fA-F]{4}|\\.?){1,2048}+" % (_HIGH, _LOW), re.DOTALL
)
_BACKSLASH = b"\\"
_ESCAPED_BACKSLASH = b"\\\\"
# Valid JSON never holds this byte.
_NUL = b"\0"


def check_weight(data: bytes, max_body_bytes: int = 0) -> None:
    """Raises a 413 if a request's body is too costly to decode."""
    if len(data) <= _SMALL_BYTES and count_marks(data) * 2 * _OBJECT_WEIGHT <= MAX_JSON_WEIGHT:
        return
    if weight_of(data) > MAX_JSON_WEIGHT:
        raise too_heavy("The request body has", MAX_JSON_WEIGHT)
    limit = max(MAX_UNICODE_BYTES, max_body_bytes * 3 // 8)
    if len(data) > limit and _unicode_bytes(data) > limit:
        message = f"The request's texts that are not plain ASCII exceed {limit} bytes (--max-body-bytes)."
        raise ApiError(message, code="request_too_large", status=413)


def weight_of(data: bytes) -> int:
    """What it costs to decode. Counting stops soon after the limit."""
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
    message = (
        f"{subject} more than {limit} values. "
        "A string, key, list or object counts as four, and eight backslashes as one."
    )
    return ApiError(message, code="request_too_large", status=413)


def without_lone_surrogates(data: bytes) -> bytes:
    """Half a surrogate pair becomes U+FFFD.

    Clients that cut strings by UTF-16 units send such escapes, and no decoder to UTF-8 accepts them.
    """
    if _NUL in data:
        return data
    mended, total = [], 0
    for piece in _slices(data):
        # In `\\ud83d` the backslash is text and begins no escape, so escaped backslashes are put aside first.
        piece, count = _LONE.subn(rb"\\ufffd", piece.replace(_ESCAPED_BACKSLASH, _NUL))
        mended.append(piece.replace(_NUL, _ESCAPED_BACKSLASH))
        total += count
        if total > MAX_LONE_SURROGATES:
            raise ApiError(f"The request body has more than {MAX_LONE_SURROGATES} halves of surrogate pairs.")
    return b"".join(mended)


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
    """None ends inside an escape, or between the halves of a surrogate pair."""
    start = 0
    while start < len(data):
        checkpoint()
        end = start + _SLICE_BYTES
        if _BACKSLASH in data[end - _PAIR_BYTES : end] and (match := _WHOLE_ESCAPES.match(data, start)):
            end = match.end()
        yield data[start:end]
        start = end


def _cut_at_quotes(piece: bytes) -> list[bytes]:
    """Its parts lie inside and outside strings by turns."""
    if _BACKSLASH in piece:
        piece = piece.replace(_ESCAPED_BACKSLASH, b"_").replace(b'\\"', b"_")
    return piece.split(b'"')


Body = TypeVar("Body", bound=BaseModel)

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_CONTAINERS = frozenset({dict, list})
# One call on more would keep the interpreter's lock for long.
_VALUES_AT_ONCE = 2**16


class UndecodableBody(ApiError):
    """The body's bytes can't be decoded as JSON at all."""


def parse(data: bytes, model: type[Body]) -> Body:
    """Decode and validate a body that has passed `check_weight`."""
    value = _decode(data.removeprefix(_BYTE_ORDER_MARK))
    if not isinstance(value, dict):
        raise ApiError("The request body must be a JSON object.")
    return validate(value, model)


def validate(value: dict[str, Any], model: type[Body]) -> Body:
    _check_depth(value)
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _explain(error) from None


def _decode(data: bytes) -> Any:
    try:
        return _decode_json(data)
    except RecursionError:
        raise _too_deep() from None
    except UnicodeDecodeError:
        raise UndecodableBody("The request body is not UTF-8 text.") from None
    except msgspec.DecodeError as error:
        raise UndecodableBody(f"The request body is not valid JSON in UTF-8: {error}.") from None


def _decode_json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return msgspec.json.decode(without_lone_surrogates(data))


def _check_depth(value: dict[str, Any]) -> None:
    """Goes down one level at a time, with no Python step for a value that is not a container."""
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        rest = chain.from_iterable([each.values() if type(each) is dict else each for each in level])
        level = []
        while members := list(islice(rest, _VALUES_AT_ONCE)):
            level += compress(members, map(_CONTAINERS.__contains__, map(type, members)))
        if not level:
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError(f"The request body is nested more than {MAX_JSON_DEPTH} levels deep.")


def _explain(error: ValidationError) -> ApiError:
    """One message, for the first field at fault.

    Pydantic reports a problem for each branch of a union. The branch that got furthest into the value is
    the one that the client meant.
    """
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    field = problems[0]["loc"][:1]
    problem = max((each for each in problems if each["loc"][:1] == field), key=_progress)
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")[:500]
    if param := _param(problem["loc"]):
        return ApiError(f"{param}: {message}.", param=param)
    return ApiError(f"{message}.")


def _progress(problem: ErrorDetails) -> tuple[int, bool]:
    return len(problem["loc"]), not problem["type"].endswith("_type")


def _param(location: tuple[int | str, ...]) -> str:
    """As in `messages[0].role`. Pydantic puts the names of union branches among those of fields."""
    param = ""
    for step in location:
        if isinstance(step, int):
            param += f"[{step}]"
        elif re.fullmatch(r"[a-z_][a-z0-9_]{0,63}", step) and step not in ("str", "int", "bool", "float"):
            param += f".{step}"
    return param.lstrip(".")
