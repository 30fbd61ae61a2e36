import json
import re

import pytest
from anthropic.types import ModelInfo

from app.api.messages.request import MessagesRequest
from tests.support.pictures import user
from tests.support.protocols import MESSAGES, comparable, message, prompt_of, xml_call
from tests.support.replay import REPORT, read_report, say, saying

COUNT = f"{MESSAGES}/count_tokens"
DIM = {"name": "dim", "input_schema": {"type": "object", "properties": {"level": {"type": "integer"}}}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CACHED = {"cache_control": {"type": "ephemeral"}}
ANSWER = "Two pairs.\n</think>\n\nFour."


def blocks(reply):
    return [(each["type"], each.get(each["type"], each.get("input"))) for each in reply["content"]]


def text(words, **more):
    return {"type": "text", "text": words, **more}


@pytest.mark.parametrize("step", [1, 3, 500])
def test_blocks_come_in_the_order_of_writing(xml, step):
    written = f"Too bright.</think>One moment.{xml_call('dim', level=4)} Sent.{xml_call('dim')}"
    reply = message(xml, messages=saying(written, step=step), tools=[DIM])
    assert blocks(reply) == [
        ("thinking", "Too bright."),
        ("text", "One moment."),
        ("tool_use", {"level": 4}),
        ("text", " Sent."),
        ("tool_use", {}),
    ]
    assert reply["stop_reason"] == "tool_use" and reply["content"][0]["signature"]


def test_the_sdk_finishes_a_tool_loop_streamed_as_it_does_whole(xml):
    def ask(history):
        thinking = {"type": "enabled", "budget_tokens": 3000}
        fields = {"model": xml.model, "max_tokens": 4000, "tools": [DIM], "thinking": thinking}
        whole = xml.anthropic.messages.create(messages=history, **fields)
        with xml.anthropic.messages.stream(messages=history, **fields) as stream:
            rebuilt = stream.get_final_message()
        assert comparable(rebuilt.model_dump(exclude_none=True)) == comparable(
            whole.model_dump(exclude_none=True)
        )
        return rebuilt

    history = saying(f"try amber</think>{xml_call('dim', level=73)}")
    first = ask(history)
    history.append({"role": "assistant", "content": first.content})
    result = {"type": "tool_result", "tool_use_id": first.content[1].id}
    last = ask([*history, user(result | {"content": say(ANSWER)})])
    assert (last.content[1].text, last.stop_reason) == ("Four.", "end_turn")
    prompt = read_report(ask([*history, user(result | {"content": REPORT})]).content[0].thinking)["prompt"]
    assert "<think>\ntry amber\n</think>\n\n" + xml_call("dim", level=73) in prompt


def test_a_history_makes_the_same_prompt_as_in_chat(xml):
    uses = [{"type": "tool_use", "id": name, "name": "dim", "input": {"level": 3}} for name in "ab"]
    thoughts = [
        {"type": "redacted_thinking", "data": "EuYBCkQ"},
        {"type": "thinking", "thinking": "Twice.", "signature": "EqQBCgIYAh"},
    ]
    history = [
        user(text("Darker.", **CACHED)),
        {"role": "assistant", "content": [*thoughts, text("On it.")]},
        {"role": "assistant", "content": uses},
        user(
            text(REPORT),
            {"type": "tool_result", "tool_use_id": "a", "content": [text("ok")]},
            {"type": "tool_result", "tool_use_id": "b", "content": "stuck", "is_error": True},
        ),
    ]
    calls = [{"id": name, "function": {"name": "dim", "arguments": '{"level": 3}'}} for name in "ab"]
    messages = [
        {"role": "system", "content": "Be brief.\n\nUse metric."},
        {"role": "user", "content": "Darker."},
        {"role": "assistant", "content": "On it.", "reasoning_content": "Twice.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "ok"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: stuck"},
        {"role": "user", "content": REPORT},
    ]
    tool = {"type": "function", "function": {"name": "dim", "parameters": DIM["input_schema"]}}
    chat = xml.chat(messages, tools=[tool])["choices"][0]["message"]["reasoning_content"]
    system = [text("Be brief."), text("Use metric.", **CACHED)]
    prompt = prompt_of(xml, MESSAGES, system=system, messages=history, tools=[DIM | CACHED])
    assert prompt == read_report(chat)["prompt"]


@pytest.mark.parametrize("as_blocks", [True, False])
def test_the_billing_line_is_dropped(xml, as_blocks):
    lines = ["x-anthropic-billing-header: cc_version=2.1.0; cch=5d1f0;", "Mind the lamps."]
    system = list(map(text, lines)) if as_blocks else "\n".join(lines)
    prompt = prompt_of(xml, MESSAGES, system=system, messages=[user(text(REPORT))])
    assert prompt.startswith("<|im_start|>system\nMind the lamps.<|im_end|>")


def test_a_final_assistant_message_is_continued(xml):
    prefill = {"role": "assistant", "content": [text("The colour is")]}
    assert prompt_of(xml, MESSAGES, messages=[user(text(REPORT)), prefill]).endswith("The colour is")
    assert blocks(message(xml, messages=[*saying(" teal."), prefill])) == [("text", " teal.")]
    empty = {"role": "assistant", "content": ""}
    assert blocks(message(xml, messages=[*saying(ANSWER), empty]))[0] == ("thinking", "Two pairs.")


def test_a_stop_sequence_is_named(xml):
    reply = message(xml, messages=saying("Say FIN.</think>Pear FIN more"), stop_sequences=["zz", " FIN"])
    assert blocks(reply) == [("thinking", "Say FIN."), ("text", "Pear")]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", " FIN")


def test_a_cut_call_says_max_tokens_and_holds_no_cut_string(xml):
    written = f"Hm.</think>{xml_call('put', path='remove the cache of the old and the new release')}"
    fields = {"model": xml.model, "messages": saying(written), "tools": [{"name": "put"}], "max_tokens": 18}
    reply = message(xml, **fields)
    assert (reply["stop_reason"], blocks(reply)[1]) == ("max_tokens", ("tool_use", {}))
    with xml.anthropic.messages.stream(**fields) as stream:
        partial = "".join(event.partial_json for event in stream if event.type == "input_json")
        assert stream.get_final_message().content[1].input == {}
    assert "remove" in partial
    with pytest.raises(ValueError):
        json.loads(partial)


def test_no_tokens_only_fills_the_cache(xml):
    reply = message(xml, messages=saying(ANSWER), max_tokens=0)
    assert (reply["content"], reply["stop_reason"], reply["usage"]["output_tokens"]) == ([], "max_tokens", 0)


@pytest.mark.parametrize(
    "fields", [{"thinking": {"type": "adaptive", "display": "omitted"}}, {"include_reasoning": False}]
)
def test_hidden_thinking_travels_in_the_signature_alone(xml, fields):
    history = saying(f"red green blue</think>{xml_call('dim', level=4)}", step=2)
    reply = message(xml, messages=history, tools=[DIM], **fields)
    assert blocks(reply) == [("thinking", ""), ("tool_use", {"level": 4})]
    assert reply["usage"]["output_tokens_details"] == {"thinking_tokens": 3}
    assert "green" not in json.dumps(reply)
    result = {"type": "tool_result", "tool_use_id": reply["content"][1]["id"], "content": REPORT}
    history = [user(text("Darker.")), {"role": "assistant", "content": reply["content"]}, user(result)]
    assert "<think>\nred green blue\n</think>" in prompt_of(xml, MESSAGES, messages=history, tools=[DIM])


def test_hidden_thinking_is_no_fallback(xml):
    reply = message(xml, messages=saying("So it is 12."), thinking={"type": "adaptive", "display": "omitted"})
    assert blocks(reply) == [("thinking", "")]


@pytest.mark.parametrize(
    ("shown", "signature", "reasoning"),
    [
        ("", "prefrontal:VG9vIGJyaWdodC4=", "Too bright."),
        ("Too dark.", "unsigned", "Too dark."),
        ("", "unsigned", None),
        ("", "VG9vIGJyaWdodC4=", None),
        ("", "prefrontal:/w==", None),
    ],
)
def test_only_our_own_signature_is_reasoning(shown, signature, reasoning):
    thinking = {"type": "thinking", "thinking": shown, "signature": signature}
    history = [
        user(text("Go.")),
        {"role": "assistant", "content": [thinking, text("Yes.")]},
        user(text("On.")),
    ]
    assert MessagesRequest(messages=history, max_tokens=9).conversation().messages[1].reasoning == reasoning


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"output_config": {"effort": "low"}}, True),
        ({"output_config": {"effort": "none"}}, False),
        ({"output_config": {"effort": "high"}, "thinking": {"type": "disabled"}}, False),
        ({"thinking": {"type": "between_tools"}}, True),
    ],
)
def test_anthropics_own_spellings_of_thinking(xml, fields, thinks):
    assert prompt_of(xml, MESSAGES, messages=[user(text(REPORT))], **fields).endswith("<think>\n") == thinks


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, ("auto", None, False)),
        ({"type": "any"}, ("required", None, True)),
        ({"type": "tool", "name": "dim"}, ("required", "dim", True)),
    ],
)
def test_tool_choices(choice, expected):
    use = MessagesRequest(messages=saying(), max_tokens=9, tools=[DIM], tool_choice=choice).task().tools
    assert (use.mode, use.name, use.parallel) == expected


def test_hosted_tools_are_left_out_and_reported(xml):
    body = {
        "messages": saying(ANSWER),
        "max_tokens": 99,
        "tools": [SEARCH, DIM],
    }
    reply = xml.http.post(f"{MESSAGES}?beta=true", json=body)
    assert reply.headers["x-request-adjusted"] == "tools.web_search=omitted"


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PREFILLED = [user(text("Go.")), {"role": "assistant", "content": "{"}]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [user(IMAGE)]}, r"messages\[0\].content\[0\].*only text"),
        ({"messages": [user({"type": "document", "source": {}})]}, "document.*only text"),
        ({"messages": [user({"type": "text"})]}, "text is needed"),
        ({"messages": [user(text("a " * 40000))]}, "prompt is too long"),
        (
            {"tools": [{"type": "function", "function": {}, "input_schema": {"type": "object"}}]},
            "name is needed",
        ),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "web_search_20250305"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "web_search_20250305"),
        ({"tools": [DIM], "tool_choice": {"type": "tool", "name": "put"}}, "put"),
        ({"tools": [DIM], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"thinking": {"type": "sometimes"}}, "thinking.type"),
        ({"messages": PREFILLED, "output_format": {"type": "json_schema", "schema": {}}}, "prefilled"),
    ],
)
def test_refusals_name_their_cause(xml, fields, said):
    reply = xml.http.post(MESSAGES, json={"messages": saying(), "max_tokens": 9, "stream": True} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    assert re.search(said, error["message"])


def test_every_error_has_anthropics_shape(keyed):
    body = {"messages": saying(), "max_tokens": 9}
    for reply, status, kind in [
        (keyed.http.post(COUNT, json=body, headers={"authorization": "none"}), 401, "authentication_error"),
        (keyed.http.post(MESSAGES, json=body | {"model": "absent"}), 404, "not_found_error"),
        (keyed.http.get(f"{MESSAGES}/batches"), 404, "not_found_error"),
        (keyed.http.get(MESSAGES), 405, "invalid_request_error"),
        (keyed.http.post(MESSAGES, content=b"{"), 400, "invalid_request_error"),
        (keyed.http.post(MESSAGES, content=b" " * (2**20 + 1)), 413, "request_too_large"),
    ]:
        error = {"type": kind, "message": reply.json()["error"]["message"]}
        assert reply.json() == {"type": "error", "error": error, "request_id": reply.headers["x-request-id"]}
        assert reply.status_code == status


def test_the_routes_are_described(xml):
    spec = xml.http.get("/openapi.json").json()
    assert {MESSAGES, COUNT, "/v1/responses"} <= spec["paths"].keys()
    schemas = spec["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(spec))) <= schemas.keys()
    assert schemas["MessagesRequest"]["required"] == ["messages", "max_tokens"]
    assert not [name for name in schemas if name.startswith("app__")], "two models share a name"


def test_the_sdk_lists_the_models(xml):
    (model,) = xml.anthropic.models.list()
    ModelInfo.model_validate(xml.http.get(f"/v1/models/{model.id}").json())
    assert (model.type, model.display_name, model.max_input_tokens) == ("model", xml.model, 32768)
    assert model.created_at.timestamp() == xml.http.get("/v1/models").json()["data"][0]["created"]


@pytest.mark.parametrize("path", [MESSAGES, COUNT, "/tokenize"])
def test_an_earlier_image_is_reported(xml, path):
    reply = xml.http.post(path, json={"messages": [user(IMAGE), *saying(ANSWER)], "max_tokens": 99})
    assert (reply.status_code, reply.headers["x-request-adjusted"]) == (200, "history.image=omitted")


def test_system_messages_change_the_effort_and_the_tools():
    shut = {"name": "shut", "input_schema": {"type": "object"}}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": shut}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "dim"}},
    ]
    history = [
        user(text("Go.")),
        {"role": "system", "output_config": {"effort": "low"}},
        {"role": "system", "content": changes, "clear_at": "next_user_message"},
    ]
    task = MessagesRequest(
        messages=history, max_tokens=9, tools=[DIM], output_config={"effort": "high"}
    ).task()
    assert task.thinking.effort == "low" and [tool.name for tool in task.tools.tools] == ["dim", "shut"]
    assert task.prompt.messages[1].content == (
        "The tool shut can be called from here on.\n\nThe tool dim must not be called from here on."
    )
    assert task.adjusted == {"messages.clear_at": "never", "history.tool_removal": "text"}


def test_the_sdk_finds_the_id_of_a_request(hermes):
    headers = {"x-request-id": "r-7"}
    message = hermes.anthropic.messages.create(
        model=hermes.model, messages=saying("a"), max_tokens=9, extra_headers=headers
    )
    assert (
        message._request_id
        == hermes.anthropic.models.retrieve(hermes.model, extra_headers=headers)._request_id
        == "r-7"
    )
