"""How each protocol reports reasoning that looped, and an output that `repetition_detection` ended.

The stub has no logits, so a script plays the engine's part: it has the ending where the engine forces it.
"""

import pytest

from app.cli.flags import parse_serve_flags
from app.engine.constraints import LOOP_KEY
from app.engine.token_cycles import LOOP_TOKENS
from tests.support.chat import CHAT, COMPLETIONS, PUT, streamed, whole
from tests.support.protocols import MESSAGES, RESPONSES, message, respond, xml_call
from tests.support.replay import say, saying

DETECTION = {"repetition_detection": {"max_pattern_size": 4, "min_count": 3}}
STUCK = "So.</think>It is" + " high tide" * 20


def looped(tokens=LOOP_TOKENS):
    return saying([" so" * tokens, "\n", "</think>", "High."], step=100)


def is_watched(server, path=CHAT, **body):
    server.post(path, **body)
    return LOOP_KEY in (server.core.stub.received[-1].sampling_params.extra_args or {})


@pytest.mark.parametrize("hidden", [False, True])
def test_chat_marks_a_loop_that_was_closed(xml, hidden):
    reply = whole(xml, looped(), include_reasoning=not hidden)
    assert reply == streamed(xml, looped(), include_reasoning=not hidden)
    assert (reply["reasoning_loop"], reply["content"], reply["finish_reason"]) == (True, "High.", "stop")


def test_so_do_responses_and_messages(xml):
    response, reply = respond(xml, input=looped()), message(xml, messages=looped())
    assert (response["reasoning_loop"], response["status"]) == (True, "completed")
    assert (reply["reasoning_loop"], reply["stop_reason"]) == (True, "end_turn")


@pytest.mark.parametrize("tokens", [20, LOOP_TOKENS - 1, LOOP_TOKENS + 1])
def test_a_loop_that_the_model_left_by_itself_has_no_mark(xml, tokens):
    assert "reasoning_loop" not in whole(xml, looped(tokens))
    assert "reasoning_loop" not in xml.post(RESPONSES, input=looped(tokens))
    assert "reasoning_loop" not in xml.post(MESSAGES, messages=looped(tokens), max_tokens=4000)


@pytest.mark.parametrize(("tokens", "counts"), [(LOOP_TOKENS, [2, 0]), (LOOP_TOKENS + 1, [0, 2])])
def test_a_loop_is_counted_for_each_choice_and_is_no_budget_hit(xml, tokens, counts):
    names = ("prefrontal_reasoning_loops_total", "prefrontal_thinking_budget_hits_total")
    before = list(map(xml.metric, names))
    xml.chat(looped(tokens), n=2, thinking_budget=LOOP_TOKENS + 1)
    assert [xml.metric(name) - count for name, count in zip(names, before, strict=True)] == counts


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, True),
        ({"thinking_token_budget": -1}, True),
        ({"tools": [PUT], "tool_choice": "required"}, True),
        ({"return_tokens_as_token_ids": True}, True),  # Without logprobs it shows no ids.
        ({"return_tokens_as_token_ids": True, "logprobs": True}, False),
        ({"return_token_ids": True}, False),
        ({"thinking": False}, False),
    ],
)
def test_who_is_watched(xml, fields, expected):
    assert is_watched(xml, messages=saying("a"), **fields) == expected


def test_a_text_completion_is_not(xml):
    assert not is_watched(xml, COMPLETIONS, prompt=say("a") + "<think>")


def test_the_operator_can_turn_it_off(hermes, monkeypatch):
    assert is_watched(hermes, messages=saying("a"))
    settings, _ = parse_serve_flags(["MODEL", "--loop-breaking", "off"])
    monkeypatch.setattr(hermes.core.service, "settings", settings)
    assert not is_watched(hermes, messages=saying("a"))


@pytest.mark.parametrize("step", [1, 7])
def test_chat_and_completions_report_a_repetition_as_vllm_does(xml, step):
    reply = whole(xml, saying(STUCK, step=step), **DETECTION)
    assert reply == streamed(xml, saying(STUCK, step=step), **DETECTION)
    assert reply["content"] == "It is" + " high tide" * 3
    [choice] = xml.post(COMPLETIONS, prompt=say(" on" * 9), **DETECTION)["choices"]
    assert choice["text"] == " on" * 3
    for each in (reply, choice):
        assert (each["finish_reason"], each["stop_reason"]) == ("repetition", "repetition_detected")


def test_responses_and_messages_report_it_as_incomplete(xml):
    response = respond(xml, input=saying(STUCK), **DETECTION)
    assert (response["status"], response["output"][-1]["status"]) == ("incomplete", "incomplete")
    reply = message(xml, messages=saying(STUCK), **DETECTION)
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("max_tokens", None)
    assert response["repetition_detected"] is reply["repetition_detected"] is True
    assert "repetition_detected" not in respond(xml, input=saying(STUCK), max_output_tokens=16)


def test_a_call_that_it_ends_is_cut(xml):
    messages = saying("So.</think>" + xml_call("put", path="a" + " on" * 9))
    reply = whole(xml, messages, tools=[PUT], **DETECTION)
    assert (reply["finish_reason"], reply["outcomes"]) == ("repetition", {0: "cut"})
    response = respond(xml, input=messages, tools=[{"type": "function", **PUT["function"]}], **DETECTION)
    assert (response["status"], response["output"][-1]["outcome"]) == ("incomplete", "cut")


def test_an_answer_that_it_ends_is_not_validated(xml):
    schema = {"type": "array", "uniqueItems": True, "items": {"type": "integer"}}
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    reply = whole(xml, saying("So.</think>[" + "1, " * 9), response_format=form, **DETECTION)
    assert reply["finish_reason"] == "repetition" and "schema_error" not in reply


def test_it_holds_in_reasoning_too_but_not_within_min_tokens(xml):
    reply = whole(xml, looped(), min_tokens=10, **DETECTION)
    assert (reply["finish_reason"], reply["tokens"]) == ("repetition", 10)


@pytest.mark.parametrize("off", [None, {}, {"max_pattern_size": 0, "min_count": None}])
def test_values_that_turn_it_off(xml, off):
    assert whole(xml, saying(STUCK), repetition_detection=off)["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "detection",
    [
        {"max_pattern_size": 4},
        {"max_pattern_size": 4, "min_count": 1},
        {"max_pattern_size": 4, "min_pattern_size": 5, "min_count": 2},
        {"max_pattern_size": -1, "min_count": 2},
        {"max_pattern_size": 1025, "min_count": 2},
        {"max_pattern_size": 1024, "min_count": 9},
        {"min_count": 2**64},
        True,
    ],
)
def test_values_that_are_refused(xml, detection):
    reply = xml.http.post(CHAT, json={"messages": saying("a"), "repetition_detection": detection})
    assert reply.status_code == 400
    assert reply.json()["error"]["param"].startswith("repetition_detection")
