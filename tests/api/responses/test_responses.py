import json

import pytest

from app.api.responses.request import ResponsesRequest
from tests.support.protocols import RESPONSES, comparable, prompt_of, respond, xml_call
from tests.support.replay import REPORT, read_report, say

DIM = {"type": "function", "name": "dim", "parameters": {"properties": {"level": {"type": "integer"}}}}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files."}
LAMPS = {"type": "namespace", "name": "mcp__lamps__", "description": "The hall's lamps.", "tools": [DIM]}
ANSWER = "Two pairs.\n</think>\n\nFour."


def kinds(response):
    return [item["type"] for item in response["output"]]


def texts(response):
    return [item["content"][0]["text"] for item in response["output"] if "content" in item]


def chat_prompt(server, messages, **fields):
    written = server.chat(messages, **fields)["choices"][0]["message"]["reasoning_content"]
    return read_report(written)["prompt"]


@pytest.mark.parametrize("step", [1, 3, 500])
def test_items_come_in_the_order_of_writing(xml, step):
    written = f"Too bright.</think>One moment.{xml_call('dim', level=4)} Sent.{xml_call('dim', level=5)}"
    response = respond(xml, input=say(written, step=step), tools=[DIM])
    assert kinds(response) == ["reasoning", "message", "function_call", "message", "function_call"]
    assert texts(response) == ["Too bright.", "One moment.", " Sent."]
    calls = response["output"][2::2]
    assert [json.loads(call["arguments"]) for call in calls] == [{"level": 4}, {"level": 5}]
    assert len({call["call_id"] for call in calls}) == 2
    assert response["status"] == "completed"


def test_the_sdk_finishes_a_tool_loop_streamed_as_it_does_whole(xml):
    def ask(history):
        fields = {"model": xml.model, "input": history, "tools": [DIM], "instructions": "Mind the lamps."}
        whole = xml.openai.responses.create(**fields)
        with xml.openai.responses.stream(**fields) as stream:
            rebuilt = stream.get_final_response()
        assert comparable(rebuilt.model_dump(exclude_none=True, warnings=False)) == comparable(
            whole.model_dump(exclude_none=True)
        )
        return rebuilt

    history = [{"role": "user", "content": say(f"try amber</think>{xml_call('dim', level=73)}")}]
    history += ask(history).output
    result = {"type": "function_call_output", "call_id": history[-1].call_id}
    assert ask([*history, result | {"output": say(ANSWER)}]).output_text == "Four."
    prompt = read_report(ask([*history, result | {"output": REPORT}]).output[0].content[0].text)["prompt"]
    assert "<think>\ntry amber\n</think>\n\n" + xml_call("dim", level=73) in prompt


def test_a_history_makes_the_same_prompt_as_in_chat(xml):
    call = {"name": "dim", "arguments": '{"level": 3}'}
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Use metric."}]},
        {"type": "message", "role": "user", "content": "Darker."},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Twice."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        *({"type": "function_call", "call_id": name, **call} for name in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "ok"}]},
        {"type": "function_call_output", "call_id": "b", "output": REPORT},
    ]
    calls = [{"id": name, "function": call} for name in "ab"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Use metric."},
        {"role": "user", "content": "Darker."},
        {"role": "assistant", "content": "On it.", "reasoning_content": "Twice.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "ok"},
        {"role": "tool", "tool_call_id": "b", "content": REPORT},
    ]
    tool = {"type": "function", "function": {"name": "dim", "parameters": DIM["parameters"]}}
    prompt = prompt_of(xml, RESPONSES, instructions="Be brief.", input=items, tools=[DIM])
    assert prompt == chat_prompt(xml, messages, tools=[tool])


def test_reasoning_comes_back_in_any_of_its_forms(xml):
    first = respond(xml, input=say("señor amber</think>Ash."), include=["reasoning.encrypted_content"])
    summary = [{"type": "summary_text", "text": "in short"}]
    for fields, expected in [
        ({"encrypted_content": first["output"][0]["encrypted_content"], "summary": summary}, "señor amber"),
        ({"encrypted_content": "gAAAAAB-another-provider", "summary": summary, "content": None}, "in short"),
        ({"encrypted_content": "prefrontal:cut", "summary": []}, ""),
    ]:
        items = [
            {"role": "user", "content": "Go."},
            {"type": "reasoning", "id": "rs_1", **fields},
            {"type": "function_call", "call_id": "a", "name": "dim", "arguments": ""},
            {"type": "function_call_output", "call_id": "a", "output": REPORT},
        ]
        assert f"<think>\n{expected}\n</think>" in prompt_of(xml, RESPONSES, input=items, tools=[DIM])


@pytest.mark.parametrize("step", [1, 500])
@pytest.mark.parametrize("key", ["input", "patch"])
def test_a_custom_tool_takes_free_text(xml, step, key):
    text = '*** Begin\n+say("\\n 🦜")\n\t*** End'
    written = f"Hm.</think>{xml_call('patch', **{key: text})}"
    call = respond(xml, input=say(written, step=step), tools=[PATCH])["output"][1]
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "patch", text)
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": REPORT}
    items = [{"role": "user", "content": "Go."}, call, result]
    assert xml_call("patch", input=text) in prompt_of(xml, RESPONSES, input=items, tools=[PATCH])


@pytest.mark.parametrize("called", ["mcp__lamps__dim", "dim"])
def test_a_namespaced_call_names_its_namespace(xml, called):
    call = respond(xml, input=say(f"</think>{xml_call(called, level=2)}"), tools=[LAMPS])["output"][0]
    assert (call["name"], call["namespace"]) == ("dim", "mcp__lamps__")
    items = [{"role": "user", "content": "Go."}, call, {"type": "function_call_output", "output": REPORT}]
    prompt = prompt_of(xml, RESPONSES, input=items, tools=[LAMPS])
    assert "<function=mcp__lamps__dim>" in prompt and "The hall's lamps." in prompt


def test_an_item_may_declare_tools(xml):
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [PATCH]},
        {"role": "user", "content": say(f"</think>{xml_call('patch', input='x')}")},
    ]
    assert kinds(respond(xml, input=items)) == ["custom_tool_call"]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("required", ("required", None, ["mcp__lamps__dim", "patch"])),
        ({"type": "custom", "name": "patch"}, ("required", "patch", ["mcp__lamps__dim", "patch"])),
        ({"type": "function", "name": "dim"}, ("required", "mcp__lamps__dim", ["mcp__lamps__dim", "patch"])),
        ({"type": "allowed_tools", "tools": [PATCH, {"type": "web_search"}]}, ("auto", None, ["patch"])),
    ],
)
def test_tool_choices(choice, expected):
    use = ResponsesRequest(input="Go.", tools=[LAMPS, PATCH], tool_choice=choice).task().tools
    assert (use.mode, use.name, [tool.name for tool in use.tools]) == expected


def test_hosted_tools_are_left_out_and_reported(xml):
    tools = [{"type": "web_search_preview"}, DIM, {"type": "local_shell"}, {"type": "x\r\ny: z"}]
    reply = xml.http.post(RESPONSES, json={"input": "Go.", "tools": tools, "store": True})
    expected = "tools.web_search=omitted, tools.local_shell=omitted, tools.other=omitted, store=false"
    assert reply.headers["x-request-adjusted"] == expected
    assert [tool["name"] for tool in reply.json()["tools"]] == ["dim"]


def test_past_calls_of_hosted_tools_and_json_outputs_stay_in_the_prompt(xml):
    items = [
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "tide table"}},
        {"type": "local_shell_call", "call_id": "a", "action": {"command": ["uptime"]}},
        {"type": "local_shell_call_output", "id": "a", "output": "9 days"},
        {"type": "function_call", "call_id": "b", "name": "dim", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "b", "output": {"type": "lamp", "lux": 12}},
        {"role": "user", "content": REPORT},
    ]
    prompt = prompt_of(xml, RESPONSES, input=items)
    assert all(text in prompt for text in ("tide table", "uptime", "9 days", '{"type":"lamp","lux":12}'))


@pytest.mark.parametrize("tool", [{"type": "function", "name": "patch"}, PATCH])
def test_a_cut_call_is_incomplete(xml, tool):
    written = f"Hm.</think>{xml_call('patch', input='remove the cache of the old and the new release')}"
    response = respond(xml, input=say(written), tools=[tool], max_output_tokens=18)
    assert (response["status"], response["completed_at"]) == ("incomplete", None)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    call = response["output"][1]
    if tool is PATCH:
        assert call["input"] == "" and call["partial_arguments"].startswith('{"input": "remove')
    else:
        with pytest.raises(ValueError):
            json.loads(call["arguments"])


@pytest.mark.parametrize(("asked", "summary"), [("auto", []), ("detailed", ["Two pairs."])])
def test_a_detailed_summary_is_the_reasoning_itself(xml, asked, summary):
    response = respond(xml, input=say(ANSWER), reasoning={"summary": asked})
    assert [part["text"] for part in response["output"][0]["summary"]] == summary
    assert texts(response) == ["Two pairs.", "Four."]


def test_reasoning_alone_falls_back_to_its_last_line(xml):
    response = respond(xml, input=say("Add them.\nSo it is 12.\n"))
    assert texts(response) == ["Add them.\nSo it is 12.", "So it is 12."]
    assert response["content_fallback"]


@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_hidden_reasoning_travels_in_encrypted_content_alone(xml, fields):
    script = say(f"red green blue</think>{xml_call('dim', level=4)}")
    response = respond(xml, input=script, tools=[DIM], top_logprobs=1, **fields)
    assert kinds(response) == ["reasoning", "function_call"] and "green" not in json.dumps(response)
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": 3}
    result = {"type": "function_call_output", "call_id": response["output"][1]["call_id"], "output": REPORT}
    history = [*user("Darker."), *response["output"], result]
    assert "<think>\nred green blue\n</think>" in prompt_of(xml, RESPONSES, input=history, tools=[DIM])


@pytest.mark.parametrize("step", [1, 4])
def test_logprobs_spell_the_answer(xml, step):
    response = respond(xml, input=say("Hm.</think>Yes 🦜 señor. END", step=step), top_logprobs=2, stop=" END")
    entries = response["output"][1]["content"][0]["logprobs"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "Yes 🦜 señor."
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}


def test_usage_and_settings_come_back(xml):
    fields = {"temperature": 0.25, "metadata": {"run": "7"}, "instructions": "Be brief."}
    response = respond(xml, input=say(ANSWER), max_output_tokens=10**6, reasoning={"effort": "low"}, **fields)
    usage = response["usage"]
    assert fields.items() <= response.items() and response["reasoning"]["effort"] == "low"
    assert response["max_output_tokens"] == 32768 - usage["input_tokens"]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": say(ANSWER)}]
    chat = xml.chat(messages)["usage"]
    assert (usage["input_tokens"], usage["total_tokens"]) == (chat["prompt_tokens"], chat["total_tokens"])


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "--store"),
        ({"conversation": "conv_1"}, "conversation", "--store"),
        ({"background": True}, "background", "--store"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "--store"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "whole conversation"),
        ({"background": True}, "background", "stream"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "store: false"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "store: false"),
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "at least one"),
        ({"input": [{"content": "Go."}]}, "input[0].role", "needed"),
        ({"input": user(IMAGE)}, "input[0].content[0]", "only text"),
        ({"input": user({"type": "input_file", "file_id": "f"})}, "input[0].content[0]", "only text"),
        ({"input": "a " * 40000, "stream": False}, "input", "maximum context length"),
        ({"tools": [{"type": "function", "function": {"name": "dim"}}]}, "tools[0].name", "needed"),
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice",
            "web_search",
        ),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": [DIM], "tool_choice": {"type": "function", "name": "put"}}, "tool_choice", "put"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format.schema", "needed"),
        ({"reasoning": {"effort": "plenty"}}, "reasoning.effort", "medium"),
    ],
)
def test_refusals_name_the_field(xml, fields, param, advice):
    reply = xml.http.post(RESPONSES, json={"input": "Go.", "stream": True} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert advice in error["message"]


def test_instructions_alone_are_a_conversation(xml):
    assert "Name a colour." in prompt_of(xml, RESPONSES, instructions=f"Name a colour. {REPORT}")


@pytest.mark.parametrize(("given", "mode"), [(None, "auto"), ("none", "none")])
def test_the_echo_has_what_the_specification_requires(xml, given, mode):
    choice = {"type": "allowed_tools", "mode": given, "tools": [{"type": "function", "name": "dim"}]}
    form = {"type": "json_schema", "name": "any", "schema": {"type": "object"}}
    fields = {"tools": [DIM], "tool_choice": choice, "text": {"format": form}, "max_output_tokens": 1}
    response = xml.post(RESPONSES, input=say("Hm"), **fields)
    assert response["tool_choice"] == choice | {"mode": mode}
    assert response["text"]["format"] == form | {"strict": False, "description": None}
