"""What the access log says of a request. Of a client's text it has only ids, and an unknown route's path."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any
from urllib.parse import quote

from app.api.http.context import RequestContext
from app.api.http.openapi import request_models
from app.generation.view import GenerationView
from app.json_types import JsonObject
from app.pooling.batch import BatchView

_LONGEST_PATH = 128
_LONGEST_ADDRESS = 64
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")
# A name and the indexes after it, as in `messages[0]`.
_STEP = re.compile(r"(\w{1,64})(\[\d{1,9}\]){0,8}", re.ASCII)


def line_for(method: str, client: tuple[str, int] | None, context: RequestContext, now: float) -> JsonObject:
    caller = context.caller
    line = {
        "time": round(now, 3),
        "request_id": caller.request_id,
        "method": method,
        "route": context.route or "other",
        "status": context.status,
        "key": caller.key.name,
        "duration_ms": round((now - caller.arrival) * 1000, 1),
    }
    if client:
        line["client"] = client[0][:_LONGEST_ADDRESS]
    if context.route is None and context.path:
        line["path"] = _bounded_path(context.path)
    if caller.trace_headers and (trace := _TRACEPARENT.match(caller.trace_headers["traceparent"])):
        line["trace_id"] = trace[1]
    if error := context.error:
        line["error"] = error.reason
        if error.param:
            line["param"] = without_own_keys(error.param)
    if context.model:
        line["model"] = context.model
        line["engine_ids"] = context.engine_ids
    if context.reply_id:
        line["reply_id"] = context.reply_id
    if context.generation:
        _add_generation(line, context.generation, caller.arrival, "error" if error else "abort")
    if context.batch:
        _add_batch(line, context.batch)
    return line


def _add_batch(line: JsonObject, batch: BatchView) -> None:
    line["prompt_tokens"] = batch.usage.prompt_tokens
    line["cached_tokens"] = batch.usage.cached_tokens
    line["vectors"] = len(batch.vectors)
    if batch.adjusted:
        line["adjusted"] = batch.adjusted


def _add_generation(line: JsonObject, generation: GenerationView, arrival: float, unfinished: str) -> None:
    if generation.first_token_at:
        line["ttft_ms"] = round((generation.first_token_at - arrival) * 1000, 1)
    usage = generation.usage
    line["prompt_tokens"] = usage.prompt_tokens
    line["cached_tokens"] = usage.cached_tokens
    line["completion_tokens"] = usage.completion_tokens
    line["reasoning_tokens"] = usage.reasoning_tokens
    line["finish_reasons"] = sorted({choice.finish_reason or unfinished for choice in generation.choices})
    if generation.adjusted:
        line["adjusted"] = generation.adjusted


def _bounded_path(path: str) -> str:
    # A client that escapes its whole URL puts the query string into the path.
    path = path.partition("?")[0]
    return quote(path[:_LONGEST_PATH], safe="/:@")[:_LONGEST_PATH]


def without_own_keys(param: str) -> str:
    """A `param` begins with a field of ours, but may go on with a key that the client chose.

    It is cut at the first name that no request has as a field: `metadata.jane_doe` becomes `metadata.*`.
    """
    kept: list[str] = []
    for step in param.split(".", 16):
        name = _STEP.fullmatch(step)
        if name is None or (kept and name[1] not in _field_names()):
            return ".".join([*kept, "*"])
        kept.append(step)
    return param


@cache
def _field_names() -> frozenset[str]:
    return frozenset(
        name for model in request_models() for name in _fields_in(model.__pydantic_core_schema__)
    )


def _fields_in(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        if schema.get("type") in ("model-fields", "typed-dict"):
            yield from schema["fields"]
        if isinstance(alias := schema.get("validation_alias"), str):
            yield alias
        schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for each in schema:
            yield from _fields_in(each)
