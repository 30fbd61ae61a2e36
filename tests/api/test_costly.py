"""Costly schemas and grammars, through the whole front-end. `tests/grammar/costly.py` lists them."""

import itertools
import json
import threading

import pytest

from app.generation import choice, receivers
from parsers.schema import References
from tests.grammar.costly import REQUESTS, SCHEMAS, calling, chat, tool, with_p
from tests.support.chat import CHAT
from tests.support.protocols import xml_call
from tests.support.replay import saying


@pytest.mark.sampled(9)
@pytest.mark.parametrize("name", REQUESTS)
def test_a_costly_request_is_served_or_refused(xml, name):
    response = xml.http.post(CHAT, content=json.dumps(REQUESTS[name]()))
    assert response.status_code in (200, 400, 413), response.text


@pytest.mark.parametrize(("name", "thread"), [("many-definitions", "work"), ("recursive", "")])
def test_a_schema_is_indexed_once_for_all_choices_and_a_large_one_in_a_thread(xml, monkeypatch, name, thread):
    threads, crawl = [], References._crawl

    def noted(references):
        threads.append(threading.current_thread().name)
        return crawl(references)

    monkeypatch.setattr(References, "_crawl", noted)
    for _ in range(2):  # The second time, the prompt is known, and could be planned on the event loop.
        threads.clear()
        choices = xml.post(CHAT, **calling(SCHEMAS[name](), "a", n=4))["choices"]
        assert {each["finish_reason"] for each in choices} == {"tool_calls"}
        assert [each.startswith(thread) for each in threads] == [True]


def test_tools_that_are_too_large_are_refused(xml):
    response = xml.http.post(CHAT, json=REQUESTS["too-large-as-tool"]())
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tools")


@pytest.mark.parametrize("step", [1, 500])
def test_slow_steps_are_spread_over_turns_of_the_loop_and_give_the_same_reply(xml, monkeypatch, step):
    value = "tide " * 200
    fields = chat(xml_call("f", p=value), tools=[tool(with_p({"type": "string"}))], n=4, max_tokens=500)
    fields["messages"] = saying(xml_call("f", p=value), step=step)
    # By this clock, every step that is timed takes a little over half of a turn's share.
    clock = itertools.count(step=receivers.MAX_SECONDS_PER_TURN * 0.51)
    monkeypatch.setattr(choice, "perf_counter", clock.__next__)
    spent, spend = [], receivers.TimeShare.spend

    def noted(share, seconds):
        spend(share, seconds)
        spent.append(share._seconds)

    monkeypatch.setattr(receivers.TimeShare, "spend", noted)
    calls = [each["message"]["tool_calls"] for each in xml.post(CHAT, **fields)["choices"]]
    assert [json.loads(only["function"]["arguments"]) for (only,) in calls] == [{"p": value}] * 4
    assert 1 < max(spent) / receivers.MAX_SECONDS_PER_TURN < 1.1
