"""Any family's damaged call, through every protocol, whole and streamed, as the vendors' SDKs read it."""

import json
import random
from dataclasses import replace

import pytest

from tests.parsers.damage import FORMATS, cases, is_meant
from tests.parsers.harness import SCALE
from tests.support.chat import streamed, whole
from tests.support.protocols import comparable, is_json, message, respond
from tests.support.replay import saying


@pytest.fixture(params=FORMATS, ids=lambda family: family.name)
def family(request, hermes, monkeypatch):
    """Each format in turn, which the `hermes` server then reads in place of its own."""
    model = hermes.core.model
    monkeypatch.setattr(model, "family", replace(request.param, header=model.family.header))
    return request.param


def chat(server, messages, schemas, stream):
    """Each of these gives every call's name and `outcome`, and its arguments if an agent could run it."""
    tools = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas]
    request = {"model": server.model, "messages": messages, "tools": tools}
    if stream:
        with server.openai.chat.completions.stream(**request) as events:
            (choice,) = events.until_done().current_completion_snapshot.choices
    else:
        (choice,) = server.openai.chat.completions.create(**request).choices
    calls = choice.message.tool_calls or []
    is_all_json = all(is_json(call.function.arguments) for call in calls)
    assert choice.finish_reason == ("stop" if not calls else "tool_calls" if is_all_json else "length")
    return [_seen(call, call.function) for call in calls]


def responses(server, messages, schemas, stream):
    tools = [
        {"type": "function", "name": name, "parameters": each, "strict": False} for name, each in schemas
    ]
    request = {"model": server.model, "input": messages, "tools": tools}
    if stream:
        with server.openai.responses.stream(**request) as events:
            response = events.get_final_response()
    else:
        response = server.openai.responses.create(**request)
    calls = [item for item in response.output if item.type == "function_call"]
    assert all((call.status == "completed") == is_json(call.arguments) for call in calls)
    return [_seen(call, call) for call in calls]


def anthropic_messages(server, messages, schemas, stream):
    tools = [{"name": name, "input_schema": each} for name, each in schemas]
    request = {"model": server.model, "messages": messages, "tools": tools, "max_tokens": 4000}
    if stream:
        with server.anthropic.messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(**request)
    if message.stop_reason == "schema_enforcement_failed":
        return None
    calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
    assert message.stop_reason == ("tool_use" if calls else "end_turn")
    return calls


def _seen(call, function):
    arguments = json.loads(function.arguments or "{}") if is_json(function.arguments) else None
    return function.name, getattr(call, "outcome", "whole"), arguments


@pytest.mark.sampled(8)
def test_a_call_that_is_presented_as_runnable_is_the_one_that_was_meant(hermes, family):
    rng, outcomes = random.Random(family.name), set()
    for case in cases(family, seed=-SCALE, each_kind=SCALE):
        request = hermes, saying(case.text, step=rng.choice((1, 3, 50))), case.tools.items()
        seen = chat(*request, stream=False)
        assert seen == chat(*request, stream=True) == responses(*request, False) == responses(*request, True)
        for name, outcome, arguments in seen:
            assert (arguments is None) == (outcome == "broken"), case
            assert arguments is None or is_meant(family, case, name, arguments), case
        runnable = [(name, arguments) for name, _, arguments in seen if arguments is not None]
        expected = runnable if len(runnable) == len(seen) else None
        assert anthropic_messages(*request, False) == anthropic_messages(*request, True) == expected, case
        outcomes.update(outcome for _, outcome, _ in seen)
    assert {"repaired", "broken"} <= outcomes


@pytest.mark.sampled(16)
def test_a_damaged_call_that_is_cut_anywhere_has_one_result(hermes, family):
    """It is the same whole and streamed, in any steps, and each protocol reports the same outcomes."""
    rng, outcomes = random.Random(family.name), set()
    for case in cases(family, seed=-SCALE, each_kind=SCALE):
        by_token, in_steps = (saying(case.text, step=step) for step in (1, rng.randint(2, 50)))
        functions = [{"name": name, "parameters": schema} for name, schema in case.tools.items()]

        tools = [{"type": "function", "function": function} for function in functions]
        limit = rng.randint(1, whole(hermes, in_steps, tools=tools)["tokens"])
        choice = whole(hermes, by_token, tools=tools, max_tokens=limit)
        assert streamed(hermes, in_steps, tools=tools, max_tokens=limit) == choice, (case, limit)
        calls = [(name, choice.get("outcomes", {}).get(at)) for at, (name, _) in enumerate(choice["calls"])]

        tools = [{"type": "function", "strict": False, **function} for function in functions]
        output, again = (
            comparable(respond(hermes, input=script, tools=tools, max_output_tokens=limit)["output"])
            for script in (by_token, in_steps)
        )
        assert output == again and _calls_in(output) == calls, (case, limit)

        tools = [{"name": name, "input_schema": schema} for name, schema in case.tools.items()]
        content, again = (
            comparable(message(hermes, messages=script, tools=tools, max_tokens=limit)["content"])
            for script in (by_token, in_steps)
        )
        assert content == again and _calls_in(content) == calls, (case, limit)
        outcomes.update(outcome for _, outcome in calls)
    assert "cut" in outcomes


def _calls_in(parts):
    return [(part["name"], part.get("outcome")) for part in parts if "name" in part]
