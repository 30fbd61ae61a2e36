"""Reads a request's body into its pydantic model, or raises an error that says what is wrong with it.

A small body is read on the event loop, and a large one in a thread. `app.decoding` makes the JSON values.

An agent sends its whole conversation with each request, so of a body with a history only what is new is
decoded. It is first only cut into its fields, and its history into items, all still as bytes. The cache may
then have the tools, and a run of items with which the history begins. They are compared byte for byte. What
remains is validated as a body of its own, and the cached parts are put into the result. So successive
requests share those objects, and nobody may change them. Any fault, and anything near a limit on the whole
history, sends the body the plain way, which has the exact checks and messages.
"""

import re
import zlib
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from msgspec import DecodeError, Raw, json
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from app.api import limits
from app.api.fields.history_builder import CachedHistory, HistoryBody
from app.cache import SharedCache, decoded_size
from app.decoding import check_depth, check_weight, decode_body, normalize_json
from app.errors import ApiError
from app.generation.task import Caller
from app.json_types import JsonObject, count_marks
from app.settings import Settings
from app.work import in_thread

Body = TypeVar("Body", bound=BaseModel)
_WithHistory = TypeVar("_WithHistory", bound=HistoryBody)
_Result = TypeVar("_Result")

# Work on a body with more bytes, or more brackets and commas, would hold up every stream.
_INLINE_BYTES = 2**18
_INLINE_MARKS = 2**13
# A shorter body is decoded faster than it is looked up.
_SMALLEST_BODY = 4096
# Clients rewrite their newest items, to move a `cache_control` or to take back a note. Those are not kept.
_UNSETTLED_ITEMS = 4
# How far back from a history's end the cache is searched.
_MAX_NEW_ITEMS = 64

_FIELDS = json.Decoder(dict[str, Raw])
_ITEMS = json.Decoder(list[Raw])
_cache = SharedCache[Any]()


async def read_json(data: bytes, model: type[Body], caller: Caller, settings: Settings) -> Body:
    """Decode and validate a body. Raises a 413 if that would cost too much, and a 400 for any fault in it."""
    await _weigh(data, caller, settings)
    if issubclass(model, HistoryBody):
        return await work_on_body(caller, lambda: parse_resent(data, model, caller.key.cache_owner))
    return await work_on_body(caller, lambda: parse(data, model))


async def read_json_as(
    data: bytes, choose_model: Callable[[JsonObject], type[Body]], caller: Caller, settings: Settings
) -> Body:
    """As `read_json`, for a body whose own fields say which model it has."""
    await _weigh(data, caller, settings)

    def read() -> Body:
        value = decode_body(normalize_json(data))
        return _validate(value, choose_model(value))

    return await work_on_body(caller, read)


async def _weigh(data: bytes, caller: Caller, settings: Settings) -> None:
    """Note what `work_on_body` must know of a body. Raises a 413 if decoding it would cost too much."""
    caller.body_bytes = len(data)
    if len(data) > _INLINE_BYTES:
        await in_thread(check_weight, data, settings.max_body_bytes)
    elif len(data) > _INLINE_MARKS:
        caller.has_many_values = count_marks(data) > _INLINE_MARKS


async def work_on_body(caller: Caller, work: Callable[[], _Result]) -> _Result:
    """Run `work`, whose time grows with the size of the caller's body."""
    if caller.body_bytes > _INLINE_BYTES or caller.has_many_values:
        return await in_thread(work)
    return work()


def parse(data: bytes, model: type[Body]) -> Body:
    """Decode and validate a body that has passed `check_weight`."""
    return _validate(decode_body(normalize_json(data)), model)


def parse_resent(data: bytes, model: type[_WithHistory], cache_owner: bytes) -> _WithHistory:
    """Give what `parse` gives, and take what this owner has sent before from the cache.

    Fast path: this saves 22% of the CPU time of an agent's turn.
    """
    data = normalize_json(data)
    if len(data) >= _SMALLEST_BODY:
        with suppress(ApiError, DecodeError, RecursionError, UnicodeDecodeError):
            if body := _parse_new_parts(data, model, cache_owner):
                return body
    return _validate(decode_body(data), model)


class _CachedTools(NamedTuple):
    validated: list[Any]
    without_effect: dict[str, str]


def _parse_new_parts(data: bytes, model: type[_WithHistory], owner: bytes) -> _WithHistory | None:
    """Validate what the cache lacks, and add the rest. None if the body must go the plain way."""
    fields = _FIELDS.decode(data)
    scope = (model, owner, bytes(fields.get("cache_salt", b"")))
    history = _History(fields, model.history_field, scope)
    if history.is_near_limits():
        return None
    tools_json = bytes(fields.get("tools", b""))
    tools = _cache.get((scope, tools_json)) if tools_json else None
    if tools:
        del fields["tools"]

    body = _validate({name: json.decode(value) for name, value in fields.items()}, model)

    history.complete(body, data)
    if tools:
        _add_tools(body, tools)
    elif tools_json:
        tools = _CachedTools(body.tools, _without_effect_in(body, "tools"))
        _cache.put((scope, tools_json), tools, decoded_size(tools_json))
    return body


class _History:
    """A body's history. It takes the cached items out of `fields`, and later puts them into the body."""

    def __init__(self, fields: dict[str, Any], name: str, scope: Hashable) -> None:
        self._name = name
        self._scope = scope
        self._sent: list[Raw] = []
        if name in fields and memoryview(fields[name])[0] == ord("["):
            self._sent = _ITEMS.decode(fields[name])
        self._key, self._known = self._find()
        self._new_marks = 0
        if self._sent:
            fields[name] = b"[%b]" % b",".join(self._sent[len(self._known.sent) :])
            self._new_marks = count_marks(fields[name])

    def is_near_limits(self) -> bool:
        """Whether the whole history may pass a limit.

        Validation sees only the new items, so it can't hold the limits on all of them together.
        """
        marks = self._known.marks + self._new_marks
        return len(self._sent) > limits.MAX_MESSAGES or marks > limits.MAX_MEMBERS

    def complete(self, body: HistoryBody, data: bytes) -> None:
        """Put the cached items before the new ones in `body`, and cache them all for the next request."""
        if not self._sent:
            return
        known, count = self._known, len(self._sent) - _UNSETTLED_ITEMS
        items = getattr(body, self._name)
        items[:0] = known.validated
        # What a report is about would be unknown to the next request, which must make it again.
        if count > len(known.sent) and not _without_effect_in(body, self._name):
            marks = known.marks + count_marks(b",".join(self._sent[len(known.sent) : count])) + 1
            known = CachedHistory(self._sent[:count], items[:count], marks, known.state)
            # A `Raw` holds on to the whole body that it is a part of.
            _cache.put(self._key_at(count), known, decoded_size(data, marks), replaces=self._key)
        if known.sent:
            body.cached_history = known

    def _find(self) -> tuple[Hashable, CachedHistory]:
        """The longest cached beginning of this history, with its key."""
        last = len(self._sent) - _UNSETTLED_ITEMS
        for count in range(last, max(last - _MAX_NEW_ITEMS, 0), -1):
            key = self._key_at(count)
            known = _cache.get(key)
            if known and known.sent == self._sent[:count]:
                return key, known
        return None, CachedHistory([], [], 0)

    def _key_at(self, count: int) -> Hashable:
        """The key for the first `count` items.

        Conversations that share this key only take each other's place in the cache.
        """
        return self._scope, count, zlib.crc32(b"".join(self._sent[max(count - 2, 0) : count]))


def _add_tools(body: HistoryBody, tools: _CachedTools) -> None:
    body.tools = tools.validated
    if tools.without_effect:
        merged = body.without_effect | tools.without_effect
        body.without_effect = {path: merged[path] for path in body.reported if path in merged}


def _without_effect_in(body: HistoryBody, field: str) -> dict[str, str]:
    return {path: value for path, value in body.without_effect.items() if path.startswith(f"{field}.")}


def _validate(value: dict[str, Any], model: type[Body]) -> Body:
    """Make `model` of a decoded body, or raise a 400 that names the first field at fault."""
    check_depth(value)
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _explain(error) from None


def _explain(error: ValidationError) -> ApiError:
    """Turn pydantic's errors into one message, for the first field at fault.

    Pydantic reports a problem for each branch of a union. The branch that got furthest into the value is the
    one that the client meant.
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
    """An error's location as a `param`, such as `messages[0].role`, without the names of union branches."""
    param = ""
    for step in location:
        if isinstance(step, int):
            param += f"[{step}]"
        elif re.fullmatch(r"[a-z_][a-z0-9_]{0,63}", step) and step not in ("str", "int", "bool", "float"):
            param += f".{step}"
    return param.lstrip(".")
