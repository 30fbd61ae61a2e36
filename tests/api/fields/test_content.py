"""Each protocol reads its history into the same typed messages, and names its own fields in errors."""

import pytest

from app.api.fields.history_builder import read_call
from app.api.messages.request import MessagesRequest
from app.api.responses.request import ResponsesRequest
from app.errors import ApiError
from app.generation.attachments import without_media
from app.generation.task import Task
from app.prompt import HistoryCall, Message, TextPart
from tests.prompt.samples import call, chat, parts, say

DEEP = '{"a":' * 100 + "1" + "}" * 100


def test_the_three_protocols_give_the_same_messages():
    arguments = {"port": "Brest"}
    expected = [
        Message("user", [TextPart("When"), TextPart("is it?")]),
        Message("assistant", [TextPart("Wait.")], "Look.", (HistoryCall("tide", arguments, "a"),)),
        Message("tool", [TextPart("Noon.")], call_id="a"),
    ]
    question = say("user", parts("When", "is it?"))
    messages = [
        question,
        say("assistant", parts("Wait."), reasoning="Look.", tool_calls=[call("a", arguments)]),
        say("tool", parts("Noon."), tool_call_id="a"),
    ]
    items = [
        question,
        {"type": "reasoning", "content": "Look."},
        say("assistant", "Wait."),
        {"type": "function_call", "call_id": "a", "name": "tide", "arguments": arguments},
        {"type": "function_call_output", "call_id": "a", "output": parts("Noon.")},
    ]
    use = {"type": "tool_use", "id": "a", "name": "tide", "input": arguments}
    blocks = [
        question,
        say("assistant", [{"type": "thinking", "thinking": "Look."}, *parts("Wait."), use]),
        say("user", [{"type": "tool_result", "tool_use_id": "a", "content": parts("Noon.")}]),
    ]
    assert chat(messages).messages == expected
    assert ResponsesRequest(input=items).conversation().messages == expected
    assert MessagesRequest(messages=blocks, max_tokens=9).conversation().messages == expected


@pytest.mark.parametrize(
    ("given", "arguments", "text"),
    [
        (None, {}, None),
        (" ", {}, None),
        ({"a": 1}, {"a": 1}, None),
        ('{"a":1}', {"a": 1}, '{"a":1}'),
        ('{"a": "b', {"raw_arguments": '{"a": "b'}, '{"a": "b'),
        ([1], {"raw_arguments": "[1]"}, "[1]"),
        (DEEP, {"raw_arguments": DEEP}, DEEP),
    ],
)
def test_any_past_arguments_are_taken(given, arguments, text):
    assert read_call("a", "tide", given) == HistoryCall("tide", arguments, "a", text)


@pytest.mark.parametrize(
    ("message", "param", "reason"),
    [
        (say("user", ["a", {"type": "image_url", "image_url": {}}]), "content[1]", "image_url"),
        (say("user", {"type": "input_audio", "input_audio": {}}), "content", "input_audio"),
        (say("user", [{"type": "file", "file": {}}]), "content[0]", "'file'"),
        (say("user", [{"image_url": "data:,"}]), "content[0].text", "only text"),
        (say("user", [{"type": ["text"]}]), "content[0]", "only text"),
        (say("assistant", [{"type": "thinking", "thinking": 7}]), "content[0].thinking", "string or a list"),
        (say("user", None, audio={"id": "a"}), "audio", "audio"),
        (say("assistant", None, tool_calls=[{"id": "a"}]), "tool_calls[0]", "no function name"),
    ],
)
def test_chat_names_what_it_cannot_serve(message, param, reason):
    with pytest.raises(ApiError, match=reason) as caught:
        without_media(Task(prompt=chat([say("user", "Hi."), message])))
    assert caught.value.param == f"messages[1].{param}"


def test_a_history_is_read_by_task_and_not_by_validation():
    image = say("user", [{"type": "image"}])
    for request in (ResponsesRequest(input=[image]), MessagesRequest(messages=[image], max_tokens=9)):
        with pytest.raises(ApiError, match="only text"):
            without_media(request.task())


def test_an_empty_prefill_alone_is_no_conversation():
    with pytest.raises(ApiError, match="at least one message"):
        MessagesRequest(messages=[say("assistant", "")], max_tokens=9).task()
