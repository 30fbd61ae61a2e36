"""How a call ended reaches the client in every protocol, and only a whole or repaired one looks runnable."""

import json

import pytest

from tests.support.chat import CHAT, streamed, whole
from tests.support.protocols import (
    RESPONSES,
    broken_xml_call,
    fold_response,
    is_json,
    message,
    named_events,
    respond,
    xml_call,
)
from tests.support.replay import say, saying

TEXT = {"type": "string"}
SCHEMA = {"type": "object", "properties": {"path": TEXT, "text": TEXT}, "required": ["path", "text"]}
CHAT_TOOLS = [
    {"type": "function", "function": {"name": "put", "parameters": SCHEMA}},
    {"type": "custom", "custom": {"name": "shell"}},
]
RESPONSES_TOOLS = [{"type": tool["type"], **tool[tool["type"]]} for tool in CHAT_TOOLS]
MESSAGES_TOOLS = [{"name": "put", "input_schema": SCHEMA}]
LONG = "word " * 400
LIMIT = 300
CALLS = {
    None: xml_call("put", path="a", text="b"),
    "repaired": xml_call("put", path="a", text="b").replace("</parameter>", "</path>", 1),
    "broken": broken_xml_call("put", path="a"),
    "cut": xml_call("put", path="a", text=LONG),
}
CUSTOM_CALLS = {"broken": broken_xml_call("shell", cmd="rm -r x"), "cut": xml_call("shell", input=LONG)}


@pytest.mark.parametrize("step", [1, 999])
@pytest.mark.parametrize(
    ("outcomes", "finish_reason", "status", "stop_reason"),
    [
        ([None, "repaired"], "tool_calls", "completed", "tool_use"),
        (["broken"], "length", "completed", "schema_enforcement_failed"),
        (["broken", None], "length", "completed", "schema_enforcement_failed"),
        ([None, "broken", None], "length", "completed", "schema_enforcement_failed"),
        ([None, "cut"], "length", "incomplete", "max_tokens"),
        (["broken", "cut"], "length", "incomplete", "schema_enforcement_failed"),
    ],
    ids=str,
)
def test_every_protocol_tells_each_outcome(xml, step, outcomes, finish_reason, status, stop_reason):
    messages = saying("</think>" + "\n".join(CALLS[outcome] for outcome in outcomes), step=step)

    chat = whole(xml, messages, tools=CHAT_TOOLS, max_tokens=LIMIT)
    assert chat == streamed(xml, messages, tools=CHAT_TOOLS, max_tokens=LIMIT)
    assert chat["finish_reason"] == finish_reason
    assert chat["outcomes"] == {at: outcome for at, outcome in enumerate(outcomes) if outcome}
    assert [is_json(text) for _, text in chat["calls"]] == [each in (None, "repaired") for each in outcomes]

    response = respond(xml, input=messages, tools=RESPONSES_TOOLS, max_output_tokens=LIMIT)
    assert response["status"] == status
    assert [item.get("outcome") for item in response["output"]] == outcomes
    assert response.get("end_turn", True) == ("broken" not in outcomes or status == "incomplete")

    reply = message(xml, messages=messages, tools=MESSAGES_TOOLS, max_tokens=LIMIT)
    assert reply["stop_reason"] == stop_reason
    assert [block.get("outcome") for block in reply["content"]] == outcomes


def test_the_sdks_read_a_broken_call(xml):
    messages = saying(f"</think>{CALLS['broken']}{CALLS[None]}")
    fields = {"model": xml.model, "max_tokens": LIMIT, "messages": messages}
    with xml.anthropic.messages.stream(**fields, tools=MESSAGES_TOOLS) as stream:
        assert stream.get_final_message().stop_reason == "schema_enforcement_failed"
    assert xml.anthropic.messages.create(**fields, tools=MESSAGES_TOOLS).content[0].outcome == "broken"
    with xml.openai.responses.stream(model=xml.model, input=messages, tools=RESPONSES_TOOLS) as stream:
        assert [item.status for item in stream.get_final_response().output] == ["incomplete", "completed"]
    with xml.openai.chat.completions.stream(**fields, tools=CHAT_TOOLS[:1]) as stream:
        (choice,) = stream.until_done().current_completion_snapshot.choices
    assert (choice.finish_reason, choice.message.tool_calls[0].outcome) == ("length", "broken")


def test_a_call_that_ended_before_the_limit_is_whole(xml):
    messages = saying(f"</think>{CALLS[None]}")
    limit = whole(xml, messages, tools=CHAT_TOOLS)["tokens"] - 1
    response = respond(xml, input=messages, tools=RESPONSES_TOOLS, max_output_tokens=limit)
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "completed")


@pytest.mark.parametrize(
    ("schema", "arguments", "members"),
    [
        (SCHEMA, {"path": "a", "text": LONG}, {"path": "a"}),
        (SCHEMA, {"path": "a", "text": "b", "mode": LONG}, None),
        (SCHEMA | {"required": []}, {"path": "a", "text": LONG}, None),
    ],
    ids=["a required one is missing", "all required ones are there", "none is required"],
)
def test_an_unfinished_input_does_not_pass_for_the_whole(xml, schema, arguments, members):
    messages = saying(f"</think>{xml_call('put', **arguments)}", step=20)
    tools = [{"name": "put", "input_schema": schema}]
    (block,) = message(xml, messages=messages, tools=tools, max_tokens=LIMIT)["content"]
    if members:
        assert block["input"] == members
    else:
        assert list(block["input"]) == ["partial_arguments"]
        assert json.dumps(arguments).startswith(block["input"]["partial_arguments"])


@pytest.mark.parametrize("outcome", CUSTOM_CALLS)
def test_a_custom_call_that_cant_be_run_has_no_input(xml, outcome):
    messages = saying(f"</think>{xml_call('shell', input='ls')}{CUSTOM_CALLS[outcome]}", step=2)
    items = respond(xml, input=messages, tools=RESPONSES_TOOLS, max_output_tokens=LIMIT)["output"]
    assert [(item["input"], item.get("outcome")) for item in items] == [("ls", None), ("", outcome)]
    written = items[1]["partial_arguments"]
    assert "rm -r x" in written or "word word" in written

    fields = {"messages": messages, "tools": CHAT_TOOLS, "max_tokens": LIMIT}
    (choice,) = xml.post(CHAT, **fields)["choices"]
    call = choice["message"]["tool_calls"][1]
    assert (choice["finish_reason"], call["outcome"]) == ("length", outcome)
    assert call["custom"] == {"name": "shell", "input": "", "partial_arguments": written}
    parts = [part for chunk in xml.events(CHAT, **fields) for part in chunk["choices"]]
    deltas = [delta for part in parts for delta in part["delta"].get("tool_calls", ())]
    assert [delta["custom"]["input"] for delta in deltas] == ["", "ls", "", ""]
    assert (deltas[-1]["outcome"], deltas[-1]["custom"]["partial_arguments"]) == (outcome, written)


def test_a_long_custom_call_keeps_its_stream_alive(xml, monkeypatch):
    monkeypatch.setattr("app.api.responses.output_items._MAX_QUIET_SECONDS", 0)
    script = say(f"</think>{xml_call('shell', input='one two three')}")
    events = named_events(xml, RESPONSES, input=script, tools=RESPONSES_TOOLS)
    *held, last = (event["delta"] for event in events if "delta" in event)
    assert set(held) == {""} and last == fold_response(events)["output"][0]["input"] == "one two three"


def test_calls_are_counted_by_outcome(xml):
    def counts():
        names = ("whole", "repaired", "broken", "cut")
        by_outcome = [xml.metric("prefrontal_call_outcomes_total", outcome=name) for name in names]
        return [
            *by_outcome,
            *(xml.metric(f"prefrontal_{name}_calls_total") for name in ("tool", "malformed")),
        ]

    before = counts()
    xml.chat(saying("</think>" + "\n".join(CALLS.values()), step=50), tools=CHAT_TOOLS, max_tokens=LIMIT)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 1, 1, 1, 4, 2]
