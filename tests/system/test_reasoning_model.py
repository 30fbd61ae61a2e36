"""SmolLM3-3B, with its real weights, through the OpenAI SDK. On a CPU it writes about a token a second."""

import json

import pytest

from tests.support import decisions

pytestmark = pytest.mark.slow

TIDE = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "The time of the next high tide at a port.",
        "parameters": {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]},
    },
}
# The system message replaces the template's own, which is 250 tokens long.
BRIEF = {"role": "system", "content": "Be brief."}
QUESTION = [BRIEF, {"role": "user", "content": "What is 17 + 25?"}]


def ask(server, messages, **fields):
    return server.openai.chat.completions.create(
        model=server.model, messages=messages, temperature=0, **fields
    )


def test_a_budget_stops_the_thinking_and_the_model_answers(smollm3):
    hits = smollm3.metric("prefrontal_thinking_budget_hits_total")
    reply = ask(
        smollm3, QUESTION, max_tokens=50, extra_body={"thinking": {"type": "enabled", "budget_tokens": 8}}
    )
    choice = reply.choices[0]
    print(choice.message)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 8
    assert choice.message.reasoning_content
    assert "42" in choice.message.content and not hasattr(choice, "content_fallback")
    assert smollm3.metric("prefrontal_thinking_budget_hits_total") == hits + 1


def test_a_token_limit_alone_leaves_room_for_an_answer(smollm3):
    reply = ask(smollm3, QUESTION, max_tokens=40)
    choice = reply.choices[0]
    print(choice.message)
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens <= 30
    assert "42" in choice.message.content and not hasattr(choice, "content_fallback")


def test_it_thinks_calls_a_tool_and_answers_from_the_result(smollm3):
    messages = [BRIEF, {"role": "user", "content": "When is the next high tide at Brest?"}]
    options = {"model": smollm3.model, "messages": messages, "tools": [TIDE], "temperature": 0}
    with smollm3.openai.chat.completions.stream(**options, extra_body={"thinking_budget": 48}) as stream:
        choice = stream.get_final_completion().choices[0]
    print(choice.message)
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("tide", {"port": "Brest"})
    assert choice.message.reasoning_content and choice.finish_reason == "tool_calls"

    messages += [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "16:42"}]
    answer = ask(smollm3, messages, tools=[TIDE], max_tokens=40, reasoning_effort="none").choices[0].message
    print(answer)
    assert "42" in answer.content


@pytest.mark.parametrize(
    "switch", ["", " /think"], ids=["thinking off", "thinking that can't be switched off"]
)
def test_decisions_are_answered_without_reasoning(smollm3, switch):
    """This template lets its system message overrule `enable_thinking`, and the model then opens a block."""
    messages = [
        {"role": "system", "content": f"Be brief.{switch}"},
        {"role": "user", "content": "My parcel is three weeks late. This is outrageous!"},
    ]
    questions = [
        decisions.predicate("The customer asks about a job."),
        decisions.choice("billing", "shipping", "recruiting", instructions="Which team?"),
        decisions.score("happy", "neutral", "angry", instructions="What is the mood?"),
    ]
    reply = smollm3.openai.decisions.create(model=smollm3.model, input=messages, questions=questions)
    print(reply)
    job, team, mood = reply.answers
    assert job.probability < 0.5 and team.choice == "shipping" and mood.score > 1.5
    assert (reply.usage.output_tokens > 3) == bool(switch)
