"""Reads a request's JSON body into its pydantic model, within the stated limits."""

import asyncio
import re
from itertools import chain, compress
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import Request

from app.api.exchange import exchange_of
from app.api.limits import MAX_JSON_DEPTH, MAX_JSON_MARKS
from app.errors import Refusal

Body = TypeVar("Body", bound=BaseModel)

_INLINE_BYTES = 2**18
# Up to this size, counting brackets is quicker than walking the values.
_SHALLOW_BYTES = 2**12
_CONTAINERS = frozenset({dict, list})
# Escaped backslashes and whole pairs are matched so as to be stepped over.
_ESCAPES = re.compile(
    rb"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
)


async def read_body(request: Request, model: type[Body]) -> Body:
    data = await _receive(request, request.app.state.service.settings.max_body_bytes)
    exchange_of(request.scope).caller.body_bytes = len(data)
    if len(data) > _INLINE_BYTES:
        return await asyncio.to_thread(_parse, data, model)
    return _parse(data, model)


async def _receive(request: Request, limit: int) -> bytes:
    declared = int(exchange_of(request.scope).headers.get(b"content-length", 0))
    chunks, size = [], 0
    while max(declared, size) <= limit:
        message = await request.receive()
        if message["type"] != "http.request":
            raise Refusal("The client left before its request was complete.", code="client_left", status=499)
        chunks.append(message["body"])
        size += len(message["body"])
        if not message["more_body"] and size <= limit:
            return b"".join(chunks)
    raise Refusal(f"The request body exceeds {limit} bytes.", code="request_too_large", status=413)


def _parse(data: bytes, model: type[Body]) -> Body:
    value = _decode(data.removeprefix(b"\xef\xbb\xbf"))
    if not isinstance(value, dict):
        raise Refusal("The request body must be a JSON object.")
    if len(data) > _SHALLOW_BYTES or data.count(b"{") + data.count(b"[") > MAX_JSON_DEPTH:
        _check_depth(value)
    try:
        return model.model_validate({name: field for name, field in value.items() if field is not None})
    except ValidationError as error:
        raise _explain(error) from None


def _decode(data: bytes) -> Any:
    if len(data) > MAX_JSON_MARKS and sum(map(data.count, b"[{,")) > MAX_JSON_MARKS:
        message = f"The request body has more than {MAX_JSON_MARKS} brackets and commas."
        raise Refusal(message, code="request_too_large", status=413)
    if b"\\" in data and (b"\\ud" in data or b"\\uD" in data):
        # Clients that cut strings by UTF-16 units send half a pair, which UTF-8 can't hold.
        data = _ESCAPES.sub(lambda match: rb"\ufffd" if match[1] else match[0], data)
    try:
        return msgspec.json.decode(data)
    except RecursionError:
        raise _too_deep() from None
    except UnicodeDecodeError:
        raise Refusal("The request body is not UTF-8 text.") from None
    except msgspec.DecodeError as error:
        raise Refusal(f"The request body is not valid JSON in UTF-8: {error}.") from None


def _check_depth(value: dict[str, Any]) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        members = list(chain.from_iterable([each.values() if type(each) is dict else each for each in level]))
        if not (level := list(compress(members, map(_CONTAINERS.__contains__, map(type, members))))):
            return
    raise _too_deep()


def _too_deep() -> Refusal:
    return Refusal(f"The request body is nested more than {MAX_JSON_DEPTH} levels deep.")


def _explain(error: ValidationError) -> Refusal:
    # Of the branches of a union, the one that got furthest is the one that the client meant.
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    field = problems[0]["loc"][:1]
    problem = max((each for each in problems if each["loc"][:1] == field), key=_progress)
    # Pydantic puts the names of union branches among the names of fields.
    steps = [step for step in problem["loc"] if isinstance(step, int) or _is_field_name(step)]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")[:500]
    return Refusal(f"{param}: {message}." if param else f"{message}.", param=param or None)


def _progress(problem: ErrorDetails) -> tuple[int, bool]:
    return len(problem["loc"]), not problem["type"].endswith("_type")


def _is_field_name(step: str) -> bool:
    return bool(re.fullmatch(r"[a-z_][a-z0-9_]{0,63}", step)) and step not in ("str", "int", "bool", "float")
