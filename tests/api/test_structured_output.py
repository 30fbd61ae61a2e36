"""Formats and strict tools over HTTP. The stub engine writes its script whatever the grammar says."""

import asyncio
import json
import threading
from unittest.mock import AsyncMock

import pytest

from app.engine.constraints import SentGrammar
from app.errors import unavailable
from app.grammar import compiler
from app.sandbox import Overrun, Sandbox
from tests.conftest import local_server
from tests.grammar.costly import DOUBLING, NESTED_PATTERN, tag
from tests.support.chat import CHAT, PUT, streamed, whole
from tests.support.client import KEYS, wait_until
from tests.support.protocols import MESSAGES, RESPONSES, message, respond
from tests.support.replay import say, saying

SET = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
PARAMETERS = {"type": "object", "properties": {"tags": SET}}
TAG = {"name": "tag", "parameters": PARAMETERS, "strict": True}
REPEATED, DISTINCT = '["a", "a"]', '["a", "b"]'


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}


def calls(*tags):
    return "\n".join(
        f'<tool_call>\n{{"name": "tag", "arguments": {{"tags": {each}}}}}\n</tool_call>' for each in tags
    )


def grammar_sent(server):
    sent = server.core.stub.received[-1].sampling_params.structured_outputs
    return sent and SentGrammar.loads(sent.grammar).grammar.rules


def refusal(server, **fields):
    response = server.http.post(CHAT, json={"messages": saying("a"), **fields})
    assert response.status_code == 400, response.text
    return response.json()["error"]


def test_a_relaxed_keyword_is_reported_and_an_answer_that_misses_it_is_marked_and_counted(hermes):
    before = hermes.metric("prefrontal_schema_errors_total", kind="answer")
    response = hermes.http.post(CHAT, json={"messages": saying(DISTINCT), **as_format(SET)})
    assert response.headers["x-request-adjusted"] == "uniqueItems=relaxed"
    assert "schema_error" not in response.json()["choices"][0]

    marked = whole(hermes, saying(f"<think>Hm.</think>{REPEATED}"), **as_format(SET))
    assert marked == streamed(hermes, saying(f"<think>Hm.</think>{REPEATED}"), **as_format(SET))
    assert (marked["content"], marked["finish_reason"]) == (REPEATED, "stop")
    assert "non-unique" in marked["schema_error"]
    assert hermes.metric("prefrontal_schema_errors_total", kind="answer") == before + 2


def test_every_protocol_marks_an_answer(hermes):
    fields = {"prompt": say(REPEATED), "n": 2, **as_format(SET)}
    assert all("schema_error" in choice for choice in hermes.post("/v1/completions", **fields)["choices"])
    assert "schema_error" in hermes.events("/v1/completions", **fields)[-1]["choices"][0]
    script, format = (
        f"<think>Hm.</think>{REPEATED}",
        {"format": {"type": "json_schema", "name": "n", "schema": SET}},
    )
    items = respond(hermes, input=say(script), text=format)["output"]
    blocks = message(hermes, messages=saying(script), output_config=format, thinking={"type": "adaptive"})[
        "content"
    ]
    for parts in (items, blocks):
        assert ["schema_error" in part for part in parts] == [False, True]


@pytest.mark.parametrize("step", [1, 500])
def test_every_protocol_marks_the_call_that_misses_its_schema(hermes, step):
    script = say(calls(DISTINCT, REPEATED, DISTINCT), step=step)
    messages, fields = (
        [{"role": "user", "content": script}],
        {"tools": [{"type": "function", "function": TAG}]},
    )
    chat = whole(hermes, messages, return_token_ids=True, **fields)
    assert chat == streamed(hermes, messages, return_token_ids=True, **fields)
    assert len(chat["calls"]) == 3
    assert chat["schema_error"].startswith("tool_calls[1]: At #/tags: ")

    items = respond(hermes, input=script, tools=[{"type": "function", **TAG}])["output"]
    tool = {"name": "tag", "input_schema": PARAMETERS, "strict": True}
    for parts in (items, message(hermes, messages=messages, tools=[tool])["content"]):
        assert ["schema_error" in part for part in parts] == [False, True, False]


@pytest.mark.parametrize(
    ("written", "fields", "stop_reason"),
    [
        (calls(DISTINCT), {"strict": True}, "tool_use"),
        (calls(REPEATED), {"strict": True}, "schema_enforcement_failed"),
        (calls(REPEATED), {"strict": False}, "tool_use"),
        (REPEATED, None, "schema_enforcement_failed"),
    ],
)
def test_messages_says_when_a_guarantee_has_failed(hermes, written, fields, stop_reason):
    body = {"output_config": {"format": {"type": "json_schema", "schema": SET}}}
    if fields:
        body = {
            "tools": [{"name": "tag", "input_schema": PARAMETERS} | fields],
            "tool_choice": {"type": "any"},
        }
    reply = message(hermes, messages=saying(written), **body)
    assert reply["stop_reason"] == stop_reason
    assert ("schema_error" in reply["content"][0]) == (REPEATED in written)


def test_a_cut_call_is_not_validated(hermes):
    tools = [{"type": "function", "function": TAG}]
    reply = whole(hermes, saying(calls(json.dumps(["a"] * 50))), tools=tools, max_tokens=30)
    assert reply["outcomes"] == {0: "cut"} and "schema_error" not in reply


def test_an_answer_is_marked_if_a_stop_string_cuts_it_short_but_not_if_the_token_limit_does(hermes):
    assert (
        "not valid JSON"
        in whole(hermes, saying("[1, 2]"), stop=",", **as_format({"type": "array"}))["schema_error"]
    )
    assert "schema_error" not in whole(hermes, saying(REPEATED), max_tokens=2, **as_format(SET))


def test_a_value_that_is_too_costly_to_validate_is_marked(hermes, monkeypatch):
    assert "schema_error" not in whole(hermes, saying(DISTINCT), **as_format(SET))
    monkeypatch.setattr(Sandbox, "run", AsyncMock(side_effect=Overrun))
    assert "could not be validated" in whole(hermes, saying(DISTINCT), **as_format(SET))["schema_error"]


def test_a_value_that_could_not_be_validated_for_want_of_room_is_not_marked(hermes, monkeypatch):
    whole(hermes, saying(DISTINCT), **as_format(SET))
    monkeypatch.setattr(Sandbox, "run", AsyncMock(side_effect=unavailable("No room.", "sandbox_busy")))
    response = hermes.http.post(CHAT, json={"messages": saying(DISTINCT), **as_format(SET)})
    assert (response.status_code, response.json()["error"]["code"]) == (503, "sandbox_busy")


def test_jobs_take_their_senders_turn_and_a_key_finds_no_grammar_of_anothers(keyed, monkeypatch):
    jobs, run = [], Sandbox.run

    async def noted(sandbox, method, *arguments):
        (sender,) = sandbox.semaphore._held.elements()  # One job at a time, though there are two choices.
        jobs.append((method, sender))
        return await run(sandbox, method, *arguments)

    monkeypatch.setattr(Sandbox, "run", noted)
    body = {"messages": saying(DISTINCT), "n": 2, **as_format({**SET, "title": "Kept apart"})}
    for name in ("ada", "ada", "unnamed"):
        keyed.http.post(CHAT, json=body, headers={"authorization": f"Bearer {KEYS[name]}"}).raise_for_status()
    first, second = dict.fromkeys(sender for _, sender in jobs)
    assert None not in (first, second)
    assert [sender for method, sender in jobs if method == "build"] == [first, second]
    assert [sender for method, sender in jobs if method != "build"] == [first] * 4 + [second] * 2


def test_a_large_schema_is_hashed_in_a_thread_and_counted_while_it_waits(hermes, monkeypatch):
    threads, counted, digest = [], [], compiler._digest

    def noted(*arguments):
        result = digest(*arguments)
        threads.append(threading.current_thread().name)
        return result

    monkeypatch.setattr(compiler, "_digest", noted)
    monkeypatch.setattr(compiler.work, "reserve", counted.append)
    whole(hermes, saying("[]"), **as_format({"type": "array", "description": "a" * 2**20}))
    assert [name.startswith("work") for name in threads] == [True]
    assert max(counted) > 2**22
    huge = as_format({"type": "array", "description": "a" * compiler.MAX_JOB_BYTES})
    assert refusal(hermes, **huge)["param"] == "response_format"


def test_a_schema_that_xgrammar_converts_is_reported(hermes):
    tag = {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": SET, "any_order": True}}
    response = hermes.http.post(CHAT, json={"messages": saying(REPEATED), "response_format": tag})
    assert response.headers["x-request-adjusted"] == "tag_json_schema=relaxed"


def test_a_client_that_leaves_cancels_the_compile_of_its_grammar(hermes, monkeypatch):
    states = []

    async def compile_for_ever(*_):
        states.append("begun")
        try:
            await asyncio.Event().wait()
        finally:
            states.append("cancelled")

    monkeypatch.setattr(Sandbox, "run", compile_for_ever)
    with hermes.open_stream(messages=saying("a"), structured_outputs={"regex": "never (compiled)"}):
        wait_until(lambda: states)
    wait_until(lambda: "cancelled" in states and hermes.is_idle())


def test_allowed_tools_bring_a_grammar_without_the_others(hermes):
    get = {"type": "function", "function": {"name": "get_tide"}}
    hermes.chat(saying("a"), tools=[PUT, get])
    assert grammar_sent(hermes) is None
    hermes.chat(
        saying("a"),
        tools=[PUT, get],
        tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [get]}},
    )
    from_chat = grammar_sent(hermes)
    flat = [{"type": "function", "strict": False, **tool["function"]} for tool in (PUT, get)]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "get_tide"}]}
    hermes.post(RESPONSES, input=say("a"), tools=flat, tool_choice=choice)
    assert grammar_sent(hermes) == from_chat
    assert "get_tide" in from_chat and "put" not in from_chat


@pytest.mark.slow
@pytest.mark.parametrize(("level", "holds_arguments"), [("function", False), ("parameter", True)])
def test_the_operator_can_have_every_call_constrained(level, holds_arguments):
    with local_server("--tool-strict-level", level) as server:
        server.post(
            MESSAGES, messages=saying("a"), max_tokens=9, tools=[{"name": "tag", "input_schema": PARAMETERS}]
        )
        assert ("tags" in grammar_sent(server)) == holds_arguments


def test_a_structural_tag_is_a_response_format_in_both_of_its_forms(hermes):
    structure = {"begin": "<f>", "schema": PARAMETERS, "end": "</f>"}
    hermes.chat(
        saying("a"), response_format={"type": "structural_tag", "structures": [structure], "triggers": ["<f"]}
    )
    older = grammar_sent(hermes)
    tag = {
        "type": "tag",
        "begin": "<f>",
        "content": {"type": "json_schema", "json_schema": PARAMETERS},
        "end": "</f>",
    }
    format = {"type": "triggered_tags", "triggers": ["<f"], "tags": [tag]}
    hermes.chat(saying("a"), response_format={"type": "structural_tag", "format": format})
    assert grammar_sent(hermes) == older
    assert refusal(hermes, response_format={"type": "structural_tag"})["param"] == "response_format.format"


def test_whitespace_can_be_turned_off_for_either_kind_of_format(hermes):
    grammars = []
    for fields in (
        {"structured_outputs": {"json_object": True}},
        {"structured_outputs": {"json_object": True, "disable_any_whitespace": True}},
        {"structured_outputs": {"disable_any_whitespace": True}, "response_format": {"type": "json_object"}},
    ):
        hermes.chat(saying("{}"), **fields)
        grammars.append(grammar_sent(hermes))
    assert grammars[0] != grammars[1] == grammars[2]


def test_a_ban_that_leaves_the_grammar_no_output_is_refused_by_name(hermes):
    [letter] = hermes.core.model.prompts.encode("a", False)
    choice = {"structured_outputs": {"choice": ["a"]}}
    for name, value in (
        ("allowed_token_ids", [letter + 1]),
        ("bad_words", ["a"]),
        ("stop_token_ids", [letter]),
    ):
        assert refusal(hermes, stream=True, **choice, **{name: value})["param"] == name
    hermes.chat(saying("a"), **choice, bad_words=["b"], stop_token_ids=[letter + 1])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("grammar", "root ::= root"),
        ("grammar", 'root ::= "secret" missing'),
        ("grammar", f"start: /{NESTED_PATTERN}/"),
        ("grammar", "root ::= " + "(" * 50_000 + '"secret"' + ")" * 50_000),
        ("regex", "(secret"),
        ("regex", "(" * 9000 + "secret" + ")" * 9000),
        ("json", '{"items":' * 100_000 + "{}" + "}" * 100_000),
        (
            "structural_tag",
            tag({"type": "json_schema", "json_schema": {"type": "string", "pattern": NESTED_PATTERN}}),
        ),
        ("structural_tag", tag({"type": "regex", "pattern": NESTED_PATTERN + "(?=a)"})),
    ],
    ids=range(9),
)
def test_a_costly_or_wrong_grammar_gets_a_400_and_is_not_logged(hermes, capfd, field, value):
    assert refusal(hermes, structured_outputs={field: value})["param"] == f"structured_outputs.{field}"
    assert "secret" not in "".join(capfd.readouterr()) + str(hermes.request_log[-1])


@pytest.mark.parametrize(
    "text", [DOUBLING, "root ::= " + "[^a] " * 6000, "\n" * 150_000 + 'start: "a"'], ids=range(3)
)
def test_a_grammar_that_is_costly_for_other_engines_is_served_or_refused(hermes, text):
    response = hermes.http.post(CHAT, json={"messages": saying("a"), "structured_outputs": {"grammar": text}})
    assert response.status_code in (200, 400)
