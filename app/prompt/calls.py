"""Fit tools, past calls and their results to what a template can render."""

import json

from app.prompt.history import REASONING_FIELDS, text_of
from app.prompt.traits import Form, Traits
from app.prompt.types import Json
from parsers import Family


def fit_calls(messages: list[Json], traits: Traits, family: Family) -> list[Json]:
    last_answer = max((at for at, message in enumerate(messages) if _is_answer(message)), default=-1)
    fitted: list[Json] = []
    position, later = 0, False
    while position < len(messages):
        message = messages[position]
        position += 1
        if "tool_calls" not in message:
            fitted.append(_orphan(message, traits) if message["role"] == "tool" else message)
            continue
        start = position
        while position < len(messages) and messages[position]["role"] == "tool":
            position += 1
        text_apart = _loses_text(message, traits, answered=start <= last_answer, later=later)
        fitted += _fit_step(message, messages[start:position], text_apart, traits, family)
        later = True
    return fitted


def complete_tool(tool: Json) -> Json:
    """Add the optional fields that some templates can't do without."""
    function = dict(tool.get("function", {}))
    function["description"] = function.get("description") or ""
    function["parameters"] = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    return {**tool, "function": function}


def describe_tools(tools: list[Json], family: Family) -> str:
    """System text for a template that renders no tools."""
    listing = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    sample = (
        "function_name",
        {"parameter_name": "value"},
        family.repair_call_id("call_0", "function_name", 0),
    )
    return f"You can call these functions:\n{listing}\n\nTo call one, write:\n{family.write_calls([sample])}"


def _is_answer(message: Json) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _fit_step(
    message: Json, results: list[Json], text_apart: bool, traits: Traits, family: Family
) -> list[Json]:
    """One assistant message with calls, and the results that follow it."""
    if traits.arguments is None or (text_apart and not traits.repeated_assistant):
        return [_calls_as_text(message, family), *(_orphan(result, traits) for result in results)]
    steps: list[Json] = []
    message = {**message, "tool_calls": [_shape(call, traits.arguments) for call in message["tool_calls"]]}
    if text_apart:
        steps.append({"role": "assistant", "content": message.pop("content")})
    if "content" not in message or (not message["content"] and ("content", None) in traits.no_content):
        message.update(traits.no_content)
    names = {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
    strays = [_orphan(result, traits) for result in results if result.get("tool_call_id") not in names]
    if not traits.unnamed_results:
        results = [{"name": names.get(result.get("tool_call_id"), ""), **result} for result in results]
    if not traits.parallel_calls and len(message["tool_calls"]) > 1:
        return [*steps, *_one_call_at_a_time(message, results, traits), *strays]
    if traits.orphan_results:
        return [*steps, message, *results]
    return [*steps, message, *(result for result in results if result.get("tool_call_id") in names), *strays]


def _loses_text(message: Json, traits: Traits, *, answered: bool, later: bool) -> bool:
    """Whether the template would drop, or refuse, what a message says beside its calls."""
    kept = (
        (traits.text_with_answered_calls if answered else traits.text_with_calls)
        and (traits.text_with_later_calls or not later)
        and (traits.text_and_reasoning_with_calls or not message.get("reasoning_content"))
    )
    return bool(message.get("content")) and not kept


def _shape(call: Json, form: Form) -> Json:
    arguments = call["function"]["arguments"]
    as_text = form is Form.TEXT or (form is Form.EITHER and arguments.written is not None)
    shaped = arguments.as_text() if as_text else arguments.values
    return {**call, "function": {**call["function"], "arguments": shaped}}


def _one_call_at_a_time(message: Json, results: list[Json], traits: Traits) -> list[Json]:
    by_id: dict[str | None, list[Json]] = {}
    for result in results:
        by_id.setdefault(result.get("tool_call_id"), []).append(result)
    steps = []
    for call in message["tool_calls"]:
        steps += [{**message, "tool_calls": [call]}, *by_id.pop(call["id"], [])]
        message = {"role": "assistant", **dict(traits.no_content)}
    return steps


def _calls_as_text(message: Json, family: Family) -> Json:
    calls = [
        (call["function"]["name"], call["function"]["arguments"].values, call["id"])
        for call in message["tool_calls"]
    ]
    content = "\n".join(filter(None, [text_of(message), family.write_calls(calls)]))
    reasoning = {name: message[name] for name in REASONING_FIELDS if name in message}
    return {"role": "assistant", "content": content, **reasoning}


def _orphan(result: Json, traits: Traits) -> Json:
    """A result whose call the template won't see."""
    if traits.orphan_results:
        return result
    return {"role": "user", "content": f"<tool_response>\n{text_of(result)}\n</tool_response>"}
