"""Checks of what depends on the model's format: reasoning, JSON schemas and tool calls."""

import json
import re
from typing import Any

import jsonschema_rs

from app.check.chat_replies import SeenCall, SeenFunction, SeenReply
from app.check.checked_model import PUZZLE, THINKING_OFF, THINKING_ON, CheckedModel, PoorAnswer
from app.check.http_client import Fault, Refusal, Skipped, quoted

_OFF_SPELLINGS: list[dict[str, Any]] = [
    THINKING_OFF,
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"reasoning_effort": "none"},
]
_OPENERS = ("<think>", "[THINK]", "<seed:think>", "<|channel|>")
_SECOND_PUZZLE = "Find the smallest number with exactly 36 divisors, and prove that none is smaller."
_BUDGET = 12
# Reasoning may pass its budget while the model writes what may be a marker. It is promised never to do so by
# more than the first number. By more than the second, it does so too rarely for two prompts in a row.
_MAX_OVERSHOOT = 64
_USUAL_OVERSHOOT = 4

_JSON_PROMPT = "The ferry reaches the port of Bergen at hour 17. Which port does it reach, and at which hour?"
# Every value is bounded, so that even a poor model comes to an end.
_SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"enum": ["Brest", "Bergen", "Cádiz"]},
        "hour": {"type": "integer", "minimum": 0, "maximum": 23},
        "berth": {"type": "string", "pattern": "^[A-F][0-9]$"},
    },
    "required": ["port", "hour", "berth"],
    "additionalProperties": False,
}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "arrival", "schema": _SCHEMA}}
_BEGINNING = '{"port":'

_TOOL_NAME = "get_weather"
_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Brest", "Bergen", "Porto"]}},
    "required": ["city"],
    "additionalProperties": False,
}
_FUNCTION = {"name": _TOOL_NAME, "description": "Get the weather in a city.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_NAMED = {"type": "function", "function": {"name": _TOOL_NAME}}
_QUESTION = "What is the weather in Bergen?"
_RESULT = json.dumps({"temperature_celsius": 17, "sky": "foggy"})
# The well-formed head of a call in the commonest families. Only the wrong family leaves it in the content.
_UNREAD_CALL = re.compile(
    rf'<tool_call>\s*\{{\s*"name":\s*"{_TOOL_NAME}"|<function={_TOOL_NAME}>|\[TOOL_CALLS\]{_TOOL_NAME}|{_TOOL_NAME}\s*<arg_key>'
)


async def thinking_switch(model: CheckedModel) -> str:
    """Check that the model reasons with thinking on, and not with any spelling of off."""
    on = await _reasoned_reply(model)
    if not on.reasoning_tokens:
        raise on.fault("The reply has reasoning, and usage counts no reasoning tokens.")
    replies = [
        await model.send(model.chat_request(PUZZLE, 12, thinking_budget=_BUDGET, **spelling))
        for spelling in _OFF_SPELLINGS
    ]
    first = replies[0]
    for other in replies[1:]:
        if first.usage.prompt_tokens != other.usage.prompt_tokens:
            message = "Two spellings of thinking off make prompts of different lengths."
            raise Fault(message, first.request, other.request)
    if any(reply.choice.reasoning for reply in replies):
        raise Skipped("The model reasons with thinking off too, as those do whose template has no switch.")
    return f"The model reasons with thinking on, and not with {len(replies)} spellings of off."


async def thinking_budget(model: CheckedModel) -> str:
    """Check that reasoning ends at its budget, and that an answer follows."""
    await _reasoned_reply(model)
    overshot = []
    for puzzle in (PUZZLE, _SECOND_PUZZLE):
        room = _BUDGET + _MAX_OVERSHOOT + 8
        reply = await model.send(model.chat_request(puzzle, room, thinking_budget=_BUDGET, **THINKING_ON))
        limit = int(reply.adjusted.get("thinking_budget", _BUDGET))
        summary = f"With a budget of {limit}, the reasoning took {reply.reasoning_tokens} tokens"
        if reply.reasoning_tokens > limit + _USUAL_OVERSHOOT:
            overshot.append(reply.request)
            if len(overshot) == 2 or reply.reasoning_tokens > limit + _MAX_OVERSHOOT:
                raise Fault(f"{summary}.", *overshot)
        elif reply.reasoning_tokens >= limit - 1:  # The newline that the engine adds may count as framing.
            if not reply.choice.answer:
                raise PoorAnswer(f"{summary}, but the model then gave no answer.")
            return f"{summary}, and an answer followed."
    raise Skipped("The model ended its reasoning by itself, before the budget fell due.")


async def hidden_thinking(model: CheckedModel) -> str:
    """Check that hidden reasoning is counted, and shown nowhere."""
    await _reasoned_reply(model)
    reply = await model.ask(PUZZLE, 1, include_reasoning=False, logprobs=True, **THINKING_ON)
    choice = reply.choice
    for place, shown in (
        ("the message", choice.reasoning),
        ("the logprobs", choice.reasoning_tokens),
        ("the content fallback", choice.content_fallback),
    ):
        if shown:
            raise reply.fault(f"Hidden reasoning is shown in {place}.")
    if not reply.reasoning_tokens:
        raise Skipped("The model didn't reason this time.")
    return f"{reply.reasoning_tokens} tokens of hidden reasoning are counted, and shown nowhere."


async def _reasoned_reply(model: CheckedModel) -> SeenReply:
    """A short reply that has reasoning. Skips the check if the model writes none."""
    reply = await model.thinking_reply()
    if reply.choice.reasoning:
        return reply
    if reply.choice.content.lstrip().startswith(_OPENERS):
        message = f"Reasoning came back as content: {quoted(reply.choice.content)}."
        raise reply.fault(f"{message} See --reasoning-parser.")
    if reply.reasoning_tokens > _USUAL_OVERSHOOT:  # An empty block may hold a few newlines.
        raise reply.fault(f"Usage counts {reply.reasoning_tokens} reasoning tokens, and none came back.")
    raise Skipped("The model doesn't reason, even with thinking on.")


async def schema(model: CheckedModel) -> str:
    """Check that an answer keeps to a JSON schema."""
    return _check_json(await model.ask(_JSON_PROMPT, 64, response_format=_FORMAT))


async def schema_after_thinking(model: CheckedModel) -> str:
    """Check that an answer keeps to a JSON schema after the model has reasoned."""
    await _reasoned_reply(model)
    return _check_json(await model.ask(_JSON_PROMPT, 64, response_format=_FORMAT, stream=True, **THINKING_ON))


def _check_json(reply: SeenReply) -> str:
    content = reply.choice.content
    compact = "".join(content.split())
    if reply.choice.finish_reason == "length" and _BEGINNING.startswith(compact[: len(_BEGINNING)]):
        raise Skipped(f"The reply ran out of tokens before its JSON was whole: {quoted(content)}.")
    if problem := _schema_error(content, _SCHEMA) or reply.choice.schema_error:
        raise reply.fault(f"The answer {quoted(content)} doesn't keep to the schema: {problem}.")
    value = json.loads(content)
    shown = json.dumps(value, ensure_ascii=False)
    if (value["port"], value["hour"]) != ("Bergen", 17):
        raise PoorAnswer(f"{shown} fits the schema, but the prompt says Bergen and 17.")
    return f"{shown} fits the schema."


def _schema_error(text: str, schema: dict[str, Any]) -> str | None:
    """Why the text is not JSON that fits the schema. None if it is."""
    try:
        jsonschema_rs.validate(schema, json.loads(text))
    except json.JSONDecodeError:
        return "it is not JSON"
    except jsonschema_rs.ValidationError as error:
        return error.message
    return None


async def forced_call(model: CheckedModel) -> str:
    """Check that a named and a required `tool_choice` each give a call that fits its schema.

    The prompt gives no cause for a call, so only the grammar can bring one about.
    """
    for tool_choice, is_streamed in ((_NAMED, False), ("required", True)):
        fields = {"tool_choice": tool_choice, "parallel_tool_calls": False, "stream": is_streamed}
        reply = await model.ask("Say hello.", 64, tools=_TOOLS, **fields)
        choice = reply.choice
        if choice.content.strip():
            raise reply.fault(f"A call was forced, and the reply has text: {quoted(choice.content)}.")
        if choice.has_broken_call:
            raise reply.fault("A call was forced, and its grammar let the model write a broken one.")
        if choice.finish_reason == "length":
            raise Skipped("The reply ran out of tokens before its call was whole.")
        names = [call.function.name for call in choice.calls]
        if names != [_TOOL_NAME]:
            raise reply.fault(f"One call of {_TOOL_NAME} was forced, and the reply has {names or 'none'}.")
        _check_finished_calls(reply)
        arguments = choice.calls[0].function.arguments
        if problem := _schema_error(arguments, _PARAMETERS) or choice.schema_error:
            raise reply.fault(f"The forced arguments {quoted(arguments)} miss their schema: {problem}.")
    return "A named call and a required one have arguments that fit their schema."


async def free_call(model: CheckedModel) -> str:
    """Check that a call that the model chooses to make comes back as a call."""
    reply = await model.ask(_QUESTION, 64, tools=_TOOLS, stream=True)
    choice = reply.choice
    if reply.adjusted.get("tools") == "unparsed":
        raise Skipped("No family reads this model's calls, as the server reports.")
    if not choice.calls:
        if _UNREAD_CALL.search(choice.answer):
            raise reply.fault(
                f"A call came back as content: {quoted(choice.content)}. See --tool-call-parser."
            )
        raise PoorAnswer(f"The model didn't call the tool, and wrote {quoted(choice.answer)}.")
    if choice.finish_reason == "length":
        if choice.has_broken_call:
            raise PoorAnswer("The model wrote a call that is past repair.")
        raise PoorAnswer("The model began a call, and didn't come to an end.")
    _check_finished_calls(reply)
    function = choice.calls[0].function
    shown = quoted(f"{function.name}({function.arguments})")
    if function.name != _TOOL_NAME or json.loads(function.arguments) != {"city": "Bergen"}:
        raise PoorAnswer(f"Asked for the weather in Bergen, the model called {shown}.")
    if choice.calls[0].outcome == "repaired":
        return f"The model chose to call {shown}, which had to be repaired."
    return f"The model chose to call {shown}."


def _check_finished_calls(reply: SeenReply) -> None:
    if reply.choice.finish_reason != "tool_calls":
        raise reply.fault(f"The reply has a call, and finishes with {reply.choice.finish_reason!r}.")
    for call in reply.choice.calls:
        if call.outcome in ("cut", "broken"):
            raise reply.fault(f"A call is {call.outcome}, and the reply finishes with 'tool_calls'.")
        if _schema_error(call.function.arguments, {"type": "object"}):
            raise reply.fault(f"A call's arguments are no JSON object: {quoted(call.function.arguments)}.")


async def tool_result(model: CheckedModel) -> str:
    """Check that a tool's result reaches the model.

    Whatever the model makes of a result, a longer one must make a longer prompt.
    """
    call = await _past_call(model)
    reply = await model.ask(_history(call, _RESULT), 40, tools=_TOOLS)
    shorter = await model.ask(_history(call, "?"), 1, tools=_TOOLS)
    if reply.usage.prompt_tokens <= shorter.usage.prompt_tokens:
        message = "The tool's result doesn't reach the model: a longer one makes no longer prompt."
        raise Fault(message, reply.request, shorter.request)
    answer = reply.choice.answer
    if "17" not in answer and "fog" not in answer.lower():
        raise PoorAnswer(f"The result, 17 °C and foggy, reached the model, which wrote {quoted(answer)}.")
    return f"The model answers from the result: {quoted(answer)}."


async def _past_call(model: CheckedModel) -> SeenCall:
    """A call for the history: the server's own if one can be forced. If not, another check says so."""
    try:
        choice = (await model.ask(_QUESTION, 64, tools=_TOOLS, tool_choice=_NAMED)).choice
        if choice.finish_reason == "tool_calls" and choice.calls:
            return choice.calls[0]
    except Refusal:
        pass
    return SeenCall(id="call00001", function=SeenFunction(_TOOL_NAME, '{"city": "Bergen"}'))


def _history(call: SeenCall, result: str) -> list[dict[str, Any]]:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return [
        {"role": "user", "content": _QUESTION},
        {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": call.id, "content": result},
    ]
