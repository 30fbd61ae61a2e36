"""From a body's bytes to its pydantic model, or to an error that says what is wrong with them."""

import re
from itertools import chain, compress, islice
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from app.api.http.json_text import without_lone_surrogates
from app.api.limits import MAX_JSON_DEPTH
from app.errors import ApiError

Body = TypeVar("Body", bound=BaseModel)

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# Some clients give their character set as a Content-Encoding.
_PLAIN_CODINGS = frozenset({b"", b"identity", b"chunked", b"utf-8", b"utf8"})
_CONTAINERS = frozenset({dict, list})
# One call on more would keep the interpreter's lock for long.
_VALUES_AT_ONCE = 2**16


def parse(data: bytes, model: type[Body], headers: dict[bytes, bytes]) -> Body:
    """`data` has passed `check_weight`."""
    try:
        value = _decode(data.removeprefix(_BYTE_ORDER_MARK))
    except ApiError:
        _check_not_compressed(headers)
        raise
    if not isinstance(value, dict):
        raise ApiError("The request body must be a JSON object.")
    return validate(value, model)


def validate(value: dict[str, Any], model: type[Body]) -> Body:
    _check_depth(value)
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _explain(error) from None


def _check_not_compressed(headers: dict[bytes, bytes]) -> None:
    """Only for a body that is not JSON. One that a proxy has unpacked may still have the header."""
    codings = b"%b,%b" % (headers.get(b"content-encoding", b""), headers.get(b"transfer-encoding", b""))
    if {coding.strip() for coding in codings.lower().split(b",")} - _PLAIN_CODINGS:
        message = "A compressed request body is not supported. Send plain JSON, with no Content-Encoding."
        raise ApiError(message, code="unsupported_encoding", status=415) from None


def _decode(data: bytes) -> Any:
    try:
        return _decode_json(data)
    except RecursionError:
        raise _too_deep() from None
    except UnicodeDecodeError:
        raise ApiError("The request body is not UTF-8 text.") from None
    except msgspec.DecodeError as error:
        raise ApiError(f"The request body is not valid JSON in UTF-8: {error}.") from None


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
