"""`return_token_ids` in Responses and Messages, and the positions that a budget forced in every protocol.

The stub has no logits, so a script plays the engine's part: it has the ending where the engine forces it.
"""

import random

import pytest

from app.api.http.reply_schemas import MessageObject, ResponseObject
from tests.api.test_token_ids import CALLS, draw_options, draw_pieces
from tests.support.chat import CHAT, PUT, spelled
from tests.support.protocols import MESSAGES, RESPONSES, message, respond
from tests.support.replay import say, saying
from tests.support.tokens import generated, ids_of

KEYS = ("prompt_token_ids", "token_ids", "token_logprobs")
FORCED = "forced_token_positions"
THOUGHT_AND_ANSWER = "<think>Secret sum.</think>Four."
# Under a budget of 4, the newline is the last token of the reasoning.
CLOSED = ["<think>", " so" * 3, "\n", "</think>", "Four.", "\n", "</think>"]


def as_response(server, messages, tools=False, max_tokens=None, **fields):
    declared = [{"type": "function", **PUT["function"]}] * tools
    reply = respond(server, input=messages, tools=declared, max_output_tokens=max_tokens, **fields)
    ResponseObject.model_validate(reply, strict=True)
    return reply


def as_message(server, messages, tools=False, max_tokens=4000, stop=None, **fields):
    declared = [{"name": "put", "input_schema": PUT["function"]["parameters"]}] * tools
    stops = [stop] if isinstance(stop, str) else stop
    reply = message(
        server, messages=messages, tools=declared, max_tokens=max_tokens, stop_sequences=stops, **fields
    )
    MessageObject.model_validate(reply, strict=True)
    return reply


def as_chat(server, messages, **fields):
    (choice,) = server.chat(messages, **fields)["choices"]
    *_, last = server.events(CHAT, messages=messages, **fields)
    assert last["choices"][0].get(FORCED) == choice.get(FORCED)
    return choice


agent_protocols = pytest.mark.parametrize("ask", [as_response, as_message])
every_protocol = pytest.mark.parametrize("ask", [as_chat, as_response, as_message])


@agent_protocols
def test_every_generated_token_has_its_id_and_its_logprob(hermes, ask):
    draw = random.Random(0)
    for _ in range(15):
        options = draw_options(draw, hermes) | {"n": 1, "return_token_ids": True}
        # Their calls are whole, so that a strict client can fold the stream.
        messages = saying(draw_pieces(draw, CALLS["hermes"][:1]), step=draw.choice([1, 3, 200]))
        has_tools = draw.random() < 0.5
        reply = ask(hermes, messages, tools=has_tools, **options)
        assert reply["prompt_token_ids"] == list(hermes.core.stub.received[-1].prompt_token_ids)
        assert len(reply["token_ids"]) == reply["usage"]["output_tokens"]
        (chat,) = hermes.chat(messages, tools=[PUT] * has_tools, **options)["choices"]
        assert reply["token_ids"] == chat["token_ids"]
        # The stub's logprob tells the token's position.
        assert reply["token_logprobs"] == [-(at % 8 + 1) / 64 for at in range(len(reply["token_ids"]))]


@agent_protocols
def test_nothing_else_in_the_reply_changes(hermes, ask):
    def blocks(reply):
        return [{**each, "id": None} for each in reply.get("output") or reply["content"]]

    plain = ask(hermes, saying(THOUGHT_AND_ANSWER))
    with_ids = ask(hermes, saying(THOUGHT_AND_ANSWER), return_token_ids=True)
    assert with_ids["token_ids"] == ids_of(hermes, f"{THOUGHT_AND_ANSWER}<|im_end|>")
    assert (with_ids.keys() - plain.keys(), blocks(with_ids)) == ({*KEYS}, blocks(plain))


@agent_protocols
def test_there_is_no_reserve_and_no_fallback(hermes, ask):
    reply = ask(hermes, saying("<think>So it is four."), max_tokens=40, return_token_ids=True)
    assert "content_fallback" not in str(reply) and len(reply.get("output") or reply["content"]) == 1
    assert not hermes.core.stub.received[-1].sampling_params.extra_args


def test_a_text_of_responses_has_its_own_logprobs_beside_them(hermes):
    reply = as_response(hermes, saying(THOUGHT_AND_ANSWER), return_token_ids=True, top_logprobs=2)
    entries = reply["output"][-1]["content"][0]["logprobs"]
    assert (spelled(entries), len(entries[0]["top_logprobs"])) == ("Four.", 2)
    assert [entry["logprob"] for entry in entries] == reply["token_logprobs"][-3:-1]


def test_messages_take_logprobs_only_beside_the_ids(hermes):
    body = {"messages": saying("a"), "max_tokens": 9, "logprobs": True}
    assert hermes.http.post(MESSAGES, json=body).status_code == 400
    response = hermes.http.post(MESSAGES, json=body | {"return_token_ids": True, "top_logprobs": 2})
    assert response.headers["x-request-adjusted"] == "top_logprobs=0"
    assert len(response.json()["token_logprobs"]) == 2


def test_a_request_that_only_fills_the_cache_has_no_tokens(hermes):
    reply = as_message(hermes, saying("a"), max_tokens=0, return_token_ids=True)
    assert reply["prompt_token_ids"] and reply["token_ids"] == reply["token_logprobs"] == []


def test_the_sdks_stream_helpers_give_them(hermes):
    messages, asking = saying(THOUGHT_AND_ANSWER), {"model": "", "extra_body": {"return_token_ids": True}}
    with hermes.openai.responses.stream(input=messages, **asking) as stream:
        response = stream.get_final_response()
    with hermes.anthropic.messages.stream(messages=messages, max_tokens=99, **asking) as stream:
        (ending,) = [event.delta for event in stream if event.type == "message_delta"]
    whole = hermes.anthropic.messages.create(messages=messages, max_tokens=99, **asking)
    for key in KEYS:
        assert getattr(response, key) == getattr(ending, key) == getattr(whole, key) != []


def test_thinking_that_is_only_not_displayed_has_its_ids(hermes):
    thinking = {"type": "adaptive", "display": "omitted"}
    reply = as_message(hermes, saying(THOUGHT_AND_ANSWER), thinking=thinking, return_token_ids=True)
    assert reply["content"][0]["thinking"] == ""
    assert reply["token_ids"] == ids_of(hermes, f"{THOUGHT_AND_ANSWER}<|im_end|>")
    assert len(reply["token_logprobs"]) == len(reply["token_ids"])


@pytest.mark.parametrize("hiding", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (RESPONSES, {"input": "Hi"}),
        (MESSAGES, {"messages": saying("a"), "max_tokens": 9}),
        (MESSAGES, {"messages": saying("a"), "max_tokens": 9, "thinking": {"display": "omitted"}}),
    ],
)
def test_the_ids_of_reasoning_that_is_withheld_are_refused(hermes, path, body, hiding):
    response = hermes.http.post(path, json=body | hiding | {"return_token_ids": True})
    assert response.status_code == 400 and "return_token_ids" in response.json()["error"]["message"]


@every_protocol
@pytest.mark.parametrize(
    ("pieces", "fields", "positions"),
    [
        (CLOSED, {"thinking_budget": 4}, [4, 5]),
        (CLOSED, {"thinking_budget": 4, "max_tokens": 5}, [4]),
        (CLOSED, {"thinking_budget": 6}, []),  # The model wrote the same tokens by itself.
        (["<think>", "</think>", "Four."], {"thinking_budget": 0}, [1]),
        (["Four."], {"thinking_budget": 0, "enable_thinking": False}, []),
        (CLOSED, {"thinking_budget": -1}, None),
        (CLOSED, {"reasoning_effort": "minimal"}, None),
        (CLOSED, {"thinking_budget": 4, "return_token_ids": False}, None),
    ],
)
def test_forced_positions(hermes, ask, pieces, fields, positions):
    for step in (1, 4):
        reply = ask(hermes, saying(pieces, step=step), **{"return_token_ids": True} | fields)
        assert reply.get(FORCED) == positions


def test_what_the_operators_cap_forces_is_listed_for_each_choice(hermes, monkeypatch):
    service = hermes.core.service
    monkeypatch.setattr(service, "settings", service.settings.model_copy(update={"max_thinking_tokens": 4}))
    reply = hermes.chat(saying(CLOSED), n=2, logprobs=True, return_tokens_as_token_ids=True)
    assert [choice[FORCED] for choice in reply["choices"]] == [[4, 5], [4, 5]]


def test_a_prompt_of_ids_has_them_too(hermes):
    prompt = hermes.post(f"{CHAT}/render", messages=saying(CLOSED))["token_ids"]
    assert generated(hermes, prompt, {"thinking_token_budget": 4})["choices"][0][FORCED] == [4, 5]
    assert FORCED not in generated(hermes, ids_of(hermes, say(CLOSED)), {})["choices"][0]
