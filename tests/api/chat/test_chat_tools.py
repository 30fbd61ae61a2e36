"""Chat's custom tools, and each way to write `tool_choice`."""

import pytest
from openai.types.chat import ChatCompletion

from app.api.chat.request import ChatRequest
from app.api.fields.tool_fields import input_fields
from app.api.messages.request import MessagesRequest
from app.api.responses.request import ResponsesRequest
from parsers import Outcome
from tests.support.chat import CHAT, PUT
from tests.support.protocols import xml_call
from tests.support.replay import REPORT, read_report, saying

PATCH = {"type": "custom", "custom": {"name": "patch", "description": "Edit a file."}}
SCRIPT = 'say "señor"\n\tback\\slash 🦜'
HELLO = [{"role": "user", "content": "Hi."}]


def streamed_calls(server, **body):
    calls = {}
    for chunk in server.events(CHAT, **body):
        for choice in chunk["choices"]:
            for delta in choice["delta"].get("tool_calls", ()):
                call = calls.setdefault((choice["index"], delta.pop("index")), delta)
                if call is not delta:
                    ((key, text),) = delta[call["type"]].items()
                    call[call["type"]][key] += text
    return [call for _, call in sorted(calls.items())]


@pytest.mark.parametrize("step", [1, 3, 500])
@pytest.mark.parametrize("more", [{}, {"logprobs": True, "return_token_ids": True}])
def test_a_custom_call_has_its_input_bare(xml, step, more):
    written = xml_call("patch", input=SCRIPT) + xml_call("patch", text="other key") + xml_call("put", n=1)
    body = {"messages": saying(f"Hm.</think>{written}", step=step), "tools": [PATCH, PUT], "n": 2, **more}
    whole = xml.post(CHAT, **body)
    ChatCompletion.model_validate(whole, strict=True)
    expected = [
        ("custom", {"name": "patch", "input": SCRIPT}),
        ("custom", {"name": "patch", "input": "other key"}),
        ("function", {"name": "put", "arguments": '{"n": 1}'}),
    ]
    calls = [call for choice in whole["choices"] for call in choice["message"]["tool_calls"]]
    for each in (calls, streamed_calls(xml, **body)):
        assert [(call["type"], call[call["type"]]) for call in each] == expected * 2


def test_the_sdk_folds_a_custom_call_and_sends_it_back(xml):
    history = saying(f"Hm.</think>{xml_call('patch', input=SCRIPT)}")
    first = xml.openai.chat.completions.create(model=xml.model, messages=history, tools=[PATCH])
    (call,) = first.choices[0].message.tool_calls
    turn = {"role": "assistant", "tool_calls": [call.model_dump()]}
    result = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
    reply = xml.chat([*HELLO, turn, result], tools=[PATCH])
    prompt = read_report(reply["choices"][0]["message"]["reasoning_content"])["prompt"]
    assert xml_call("patch", input=SCRIPT) in prompt and "Edit a file." in prompt


@pytest.mark.parametrize(
    "arguments", ['{"why": "tidy", "input": "x"}', '{"input": "x", "n": 1}', '{"input": [1]}']
)
def test_a_custom_call_loses_no_value(arguments):
    assert input_fields(arguments, Outcome.WHOLE) == {"input": arguments}


def allowed(mode):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [PATCH]}}


@pytest.mark.parametrize(
    ("choice", "mode", "name", "names"),
    [
        ({"type": "none"}, "none", None, ["patch", "put"]),
        ({"type": "required"}, "required", None, ["patch", "put"]),
        (PATCH, "required", "patch", ["patch", "put"]),
        ({"function": {"name": "put"}}, "required", "put", ["patch", "put"]),
        (allowed("required"), "required", None, ["patch"]),
        (allowed("none"), "none", None, ["patch"]),
    ],
)
def test_tool_choices(choice, mode, name, names):
    use = ChatRequest(messages=HELLO, tools=[PATCH, PUT | {"type": None}], tool_choice=choice).task().tools
    assert (use.mode, use.name, [tool.name for tool in use.tools]) == (mode, name, names)


@pytest.mark.parametrize("choice", ["none", {"type": "none"}])
def test_the_other_protocols_take_a_mode_in_both_forms(choice):
    tools = [{"type": "custom", "name": "patch"}]
    assert ResponsesRequest(input="Hi.", tools=tools, tool_choice=choice).task().tools.mode == "none"
    assert (
        MessagesRequest(messages=HELLO, max_tokens=9, tools=tools, tool_choice=choice).task().tools.mode
        == "none"
    )
