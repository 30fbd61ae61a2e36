"""The fields of a response that repeat its request, as it was served."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from app.api.replies.large_json import encode
from app.api.responses.tool_set import ResponsesTool, is_client_search
from app.errors import ApiError
from app.json_types import JsonObject

if TYPE_CHECKING:
    from app.api.responses.request import ResponsesRequest

# A stream repeats these fields in three or four events, which are made on the event loop. The limit on all of
# them has room for instructions of a million tokens.
MAX_REPEATED_BYTES = 2**23
# For each of the fields that are only repeated. OpenAI's own limits on `metadata` come to 9,216 characters.
MAX_LABEL_BYTES = 2**16
_TOOL_TYPES = ("function", "custom", "namespace")
_LABELS = ("metadata", "prompt_cache_key", "safety_identifier")
_NEUTRAL_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_AS_SENT = ("background", "max_tool_calls", "parallel_tool_calls", "top_logprobs", "truncation")


def repeated_fields(request: "ResponsesRequest") -> dict[str, Raw]:
    """The JSON of the fields that can be long. Raises a 400 if they are too long."""
    tools = [_tool(tool) for tool in request.tools if tool["type"] in _TOOL_TYPES or is_client_search(tool)]
    values = {
        "instructions": request.instructions,
        "tools": tools,
        "tool_choice": _tool_choice(request),
        "text": {"format": _text_format(request)},
        **{name: getattr(request, name) for name in _LABELS},
    }
    fields = {name: Raw(encode(value)) for name, value in values.items()}
    for name in _LABELS:
        if len(fields[name]) > MAX_LABEL_BYTES:
            raise ApiError(f"{name} may have {MAX_LABEL_BYTES} bytes of JSON.", param=name)
    if sum(map(len, fields.values())) > MAX_REPEATED_BYTES:
        message = (
            "A response repeats instructions, tools, tool_choice and text, so together they may have "
            f"{MAX_REPEATED_BYTES} bytes of JSON. Send long text in input."
        )
        raise ApiError(message, param=max(fields, key=lambda name: len(fields[name])))
    return fields


def echo(
    request: "ResponsesRequest", model_name: str, sampling_defaults: Mapping[str, Any], *, stored: bool
) -> JsonObject:
    """A response's settings: all its fields that don't change as it runs, but for its id and time."""
    thinking = request.thinking_policy()
    fields = {
        "model": model_name,
        **request.repeated,
        "reasoning": {
            "effort": "none" if thinking.mode == "off" else thinking.effort,
            "summary": request.summary,
        },
        "max_output_tokens": request.max_output_tokens,
        **_sampling(request, sampling_defaults),
        **{name: getattr(request, name) for name in _AS_SENT},
        "previous_response_id": request.previous_response_id or None,
        "store": stored,
        "service_tier": "default",
    }
    if request.conversation_id:
        fields["conversation"] = {"id": request.conversation_id}
    return fields


def _tool(tool: ResponsesTool) -> JsonObject:
    if tool["type"] != "function":
        return dict(tool)
    return {"description": None, "parameters": None, "strict": None, **tool}


def _tool_choice(request: "ResponsesRequest") -> str | JsonObject:
    if isinstance(request.tool_choice, str):
        return request.tool_choice
    choice = request.tool_choice.model_dump(exclude_none=True)
    if request.tool_choice.type == "allowed_tools":
        return {"mode": "auto", "tools": [], **choice}
    return choice


def _text_format(request: "ResponsesRequest") -> JsonObject:
    if request.text.format is None:
        return {"type": "text"}
    form = request.text.format.model_dump(by_alias=True, exclude_none=True)
    served = request.text.format.format("text.format")
    if served and served.kind == "json_schema":
        return {
            "name": "",
            "description": None,
            "strict": False,
            **form,
            "type": served.kind,
            "schema": served.value,
        }
    return form


def _sampling(request: "ResponsesRequest", defaults: Mapping[str, Any]) -> JsonObject:
    """The request's value, or else the model's default, or else the one that changes nothing."""
    values = {}
    for name, neutral in _NEUTRAL_SAMPLING.items():
        values[name] = getattr(request, name)
        if values[name] is None:
            values[name] = defaults.get(name, neutral)
    return values
