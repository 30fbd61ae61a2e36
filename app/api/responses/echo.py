"""The fields of a response that repeat its request, as it was served."""

from msgspec import Raw

from app.api.encoder import encode
from app.api.responses.request import ResponsesRequest
from app.api.responses.tools import ResponsesTool
from app.api.turns import Json
from app.generation.generation import Generation

_NEUTRAL_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_AS_SENT = (
    *("max_tool_calls", "metadata", "parallel_tool_calls", "prompt_cache_key", "safety_identifier"),
    "top_logprobs",
)
_ALWAYS = {
    "background": False,
    "previous_response_id": None,
    "service_tier": "default",
    "store": False,
    "truncation": "disabled",
}


def echo(request: ResponsesRequest, generation: Generation) -> Json:
    task, choice, form = generation.task, request.tool_choice, request.text.format
    defaults = _NEUTRAL_SAMPLING | generation.model.checkpoint.defaults
    asked = {name: getattr(request, name) for name in _NEUTRAL_SAMPLING}
    tools = [_tool(tool) for tool in request.tools if tool["type"] in ("function", "custom", "namespace")]
    return {
        "model": request.model or generation.model.name,
        # These two can be long, and a stream repeats them three times.
        "instructions": Raw(encode(request.instructions)),
        "tools": Raw(encode(tools)),
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        "text": {"format": form.model_dump(by_alias=True, exclude_none=True) if form else {"type": "text"}},
        "reasoning": {
            "effort": "none" if task.thinking.mode == "off" else task.thinking.effort,
            "summary": request.summary,
        },
        "max_output_tokens": task.max_tokens and generation.plans[0].order.max_tokens,
        **{name: defaults[name] if value is None else value for name, value in asked.items()},
        **{name: getattr(request, name) for name in _AS_SENT},
        **_ALWAYS,
    }


def _tool(tool: ResponsesTool) -> Json:
    absent = dict.fromkeys(("description", "parameters", "strict")) if tool["type"] == "function" else {}
    return {**absent, **tool}
