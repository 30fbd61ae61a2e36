"""A request that asks for token ids gets only what was sampled, with one logprob entry for each token."""

import random

import pytest

from app.engine.constraints import LIMIT_KEY, UNLIMITED, WorkerLimit
from tests.support.chat import CHAT, COMPLETIONS, PUT, spelled, streamed, whole
from tests.support.replay import say, saying
from tests.support.wire import beside

TEXT = ["Tide", " tables", "\n", "\n\n", " ", "é", "🦜", "<", "</", "think>", "@@", "end", '"', "}"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=", "</parameter>", "<|im_start|>"]
CALLS = {
    "hermes": [
        '<tool_call>\n{"name": "put", "arguments": {"path": "a 🦜\\n", "n": 12}}\n</tool_call>',
        "<tool_call>\n{'name': 'put', 'arguments': {'path': 'a',}\n</tool_call>",
        '<tool_call>\n{"name": "patch", "arguments": {"input": "a\\u00e9\\nb"}}\n</tool_call>',
        '{"name": "put", "arguments": {}}',
    ],
    "xml": [
        "<tool_call>\n<function=put>\n<parameter=path>\na 🦜\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<function=put>\n<parameter=path>\na\n</parameter>\nstray\n</function>\n</tool_call>",
        "<tool_call>\n<function=patch>\n<parameter=input>\né\nb\n</parameter>\n</function>\n</tool_call>",
    ],
}
PATCH = {"type": "custom", "custom": {"name": "patch"}}
STRICT_PUT = {"type": "function", "function": PUT["function"] | {"strict": True}}
THOUGHT_AND_ANSWER = saying("<think>Secret sum.</think>Four.")
EVERY_TOKEN, ANSWER = "<think>Secret sum.</think>Four.<|im_end|>", "Four."


def draw_options(draw, server):
    """Fields that both routes have."""
    stop_tokens = server.post("/tokenize", prompt=draw.choice(["</think>", "end", "é"]))["tokens"]
    return {
        "n": draw.choice([1, 1, 3]),
        "max_tokens": draw.choice([draw.randint(1, 30), 120]),
        "stop": draw.choice([None, None, "@@end", [" t", "\n\n"], "🦜"]),
        "stop_token_ids": draw.choice([None, None, stop_tokens]),
        "include_stop_str_in_output": draw.random() < 0.3,
        "skip_special_tokens": draw.random() < 0.7,
        "ignore_eos": draw.random() < 0.1,
    }


def draw_pieces(draw, calls):
    return draw.choices([*TEXT, *MARKUP, *calls * 2], k=draw.randint(1, 10))


def assert_one_entry_for_each_id(server, path, body, rated_tokens):
    """Whole and streamed. `rated_tokens` gives each token and its logprob from a choice's `logprobs`."""
    reply = server.post(path, **body)
    expected = {choice["index"]: choice["token_ids"] for choice in reply["choices"]}
    assert sum(map(len, expected.values())) == reply["usage"]["completion_tokens"]
    for chunks in ([reply], server.events(path, **body)):
        for index, token_ids in expected.items():
            parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == index]
            assert [token for part in parts for token in part.get("token_ids", ())] == token_ids, body
            rated = [pair for part in parts if part["logprobs"] for pair in rated_tokens(part["logprobs"])]
            # The stub's logprob tells the token's position.
            in_order = [(f"token_id:{token}", -(at % 8 + 1) / 64) for at, token in enumerate(token_ids)]
            assert rated == in_order, body


@pytest.mark.parametrize("name", CALLS)
def test_chat_has_one_entry_for_each_id(request, name):
    def rated_tokens(logprobs):
        assert logprobs.keys() == {"content", "refusal"}
        return [(entry["token"], entry["logprob"]) for entry in logprobs["content"]]

    server, draw = request.getfixturevalue(name), random.Random(name)
    for _ in range(50):
        body = draw_options(draw, server) | {
            "messages": saying(draw_pieces(draw, CALLS[name]), step=draw.choice([1, 2, 3, 7, 200])),
            "tools": draw.choice([None, [PUT], [PUT, PATCH], [STRICT_PUT]]),
            "parallel_tool_calls": draw.random() < 0.6,
            "enable_thinking": draw.random() < 0.6,
            "logprobs": True,
            "top_logprobs": draw.choice([0, 2]),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        assert_one_entry_for_each_id(server, CHAT, body, rated_tokens)


def test_a_text_completion_has_one_entry_for_each_id(hermes):
    def rated_tokens(logprobs):
        assert len(set(map(len, logprobs.values()))) == 1
        return zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)

    draw = random.Random(0)
    for _ in range(50):
        prompts = [say(draw_pieces(draw, CALLS["hermes"]), step=draw.choice([1, 3, 200])) for _ in range(2)]
        body = draw_options(draw, hermes) | {
            "prompt": draw.choice([prompts, prompts[0]]),
            "logprobs": draw.choice([0, 2]),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        assert_one_entry_for_each_id(hermes, COMPLETIONS, body, rated_tokens)


@pytest.mark.parametrize(
    ("settings", "fields", "expected"),
    [
        ({}, {}, ANSWER),
        ({}, {"return_token_ids": True}, EVERY_TOKEN),
        ({}, {"return_tokens_as_token_ids": True}, EVERY_TOKEN),
        ({}, {"return_token_ids": True, "logprobs_scope": "answer"}, ANSWER),
        ({"return_tokens_as_token_ids": True}, {}, EVERY_TOKEN),
        ({"return_tokens_as_token_ids": True}, {"return_tokens_as_token_ids": False}, ANSWER),
        ({"return_tokens_as_token_ids": True}, {"logprobs_scope": "answer"}, ANSWER),
        ({"logprobs_scope": "all"}, {}, EVERY_TOKEN),
        ({"logprobs_scope": "all"}, {"logprobs_scope": "answer"}, ANSWER),
        ({"logprobs_scope": "answer"}, {"return_token_ids": True}, EVERY_TOKEN),
    ],
)
def test_the_scope(hermes, monkeypatch, settings, fields, expected):
    service = hermes.core.service
    monkeypatch.setattr(service, "settings", service.settings.model_copy(update=settings))
    reply = whole(hermes, THOUGHT_AND_ANSWER, logprobs=True, **fields)
    assert spelled(reply["logprobs"]["content"]) == expected


@pytest.mark.parametrize("field", ["return_token_ids", "return_tokens_as_token_ids"])
def test_the_ids_of_a_reply_with_hidden_reasoning_are_refused(hermes, field):
    body = {"messages": THOUGHT_AND_ANSWER, "include_reasoning": False, "logprobs": True, field: True}
    response = hermes.http.post(CHAT, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize(
    ("settings", "fields", "adjusted"),
    [
        ({}, {"logprobs_scope": "all"}, "logprobs_scope=answer"),
        ({"logprobs_scope": "all"}, {}, "logprobs_scope=answer"),
        ({"return_tokens_as_token_ids": True}, {}, "logprobs_scope=answer"),
        ({}, {"return_tokens_as_token_ids": True, "logprobs_scope": "answer"}, None),
    ],
)
def test_hidden_reasoning_narrows_the_scope_and_says_so(hermes, monkeypatch, settings, fields, adjusted):
    service = hermes.core.service
    monkeypatch.setattr(service, "settings", service.settings.model_copy(update=settings))
    body = {"messages": THOUGHT_AND_ANSWER, "include_reasoning": False, **fields}
    assert "x-request-adjusted" not in hermes.http.post(CHAT, json=body).headers
    response = hermes.http.post(CHAT, json=body | {"logprobs": True})
    assert response.headers.get("x-request-adjusted") == adjusted
    logprobs = response.json()["choices"][0]["logprobs"]
    assert (logprobs.keys(), spelled(logprobs["content"])) == ({"content", "refusal"}, ANSWER)


def test_responses_keep_the_entries_of_their_text(hermes):
    with beside(hermes, logprobs_scope="all", return_tokens_as_token_ids=True) as server:
        reply = server.post("/v1/responses", input=THOUGHT_AND_ANSWER, top_logprobs=1)
    assert spelled(reply["output"][-1]["content"][0]["logprobs"]) == ANSWER


@pytest.mark.parametrize(
    ("path", "body", "adjusted"),
    [
        (CHAT, {"messages": saying("a"), "return_routed_experts": True}, "return_routed_experts=false"),
        (COMPLETIONS, {"prompt": say("a"), "return_routed_experts": True}, "return_routed_experts=false"),
        (COMPLETIONS, {"prompt": say("a"), "logprobs_scope": "answer"}, "logprobs_scope=all"),
    ],
)
def test_what_a_trainer_asks_in_vain_is_reported(hermes, path, body, adjusted):
    assert hermes.http.post(path, json=body).headers["x-request-adjusted"] == adjusted


ASKING_FOR_IDS = [{"return_token_ids": True}, {"return_tokens_as_token_ids": True, "logprobs": True}]


@pytest.mark.parametrize("asking", ASKING_FOR_IDS)
def test_a_trainer_gets_no_content_fallback(hermes, asking):
    unanswered = saying("<think>So it is four.")
    assert whole(hermes, unanswered)["content"] == "So it is four."
    for reply in (whole(hermes, unanswered, **asking), streamed(hermes, unanswered, **asking)):
        assert not reply["content"] and not reply["content_fallback"]


@pytest.mark.parametrize("asking", ASKING_FOR_IDS)
@pytest.mark.parametrize(
    ("cap", "fields", "budget", "adjusted"),
    [
        (None, {}, None, None),
        (None, {"reasoning_effort": "low"}, None, "thinking_budget=-1"),
        (None, {"reasoning_effort": "high"}, None, None),
        (None, {"reasoning_effort": "low", "thinking_budget": 9}, 9, None),
        (2000, {}, 2000, "thinking_budget=2000"),
        (2000, {"reasoning_effort": "low"}, 2000, "thinking_budget=2000"),
        (2000, {"thinking_budget": -1}, 2000, "thinking_budget=2000"),
        (2000, {"thinking_budget": 9}, 9, None),
    ],
)
def test_only_its_own_budget_and_the_operators_cap_limit_a_trainer(
    hermes, monkeypatch, asking, cap, fields, budget, adjusted
):
    service = hermes.core.service
    monkeypatch.setattr(service, "settings", service.settings.model_copy(update={"max_thinking_tokens": cap}))
    body = {"messages": THOUGHT_AND_ANSWER, "max_tokens": 40, **fields, **asking}
    assert hermes.http.post(CHAT, json=body).headers.get("x-request-adjusted") == adjusted
    sent = hermes.core.stub.received[-1].sampling_params.extra_args or {}
    if budget is None:
        assert not sent
    else:
        limit = WorkerLimit(*sent[LIMIT_KEY])
        # The newline before the closer counts within both.
        assert (limit.budget + 1, limit.close_by + 1) == (budget, UNLIMITED)
