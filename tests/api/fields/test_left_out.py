"""What the model can't take never ends a conversation, unless the user has just attached it."""

import json

import pytest

from app.api.chat.request import ChatRequest
from app.api.messages.request import MessagesRequest
from app.api.responses.request import ResponsesRequest
from app.errors import ApiError
from app.generation.attachments import without_media
from app.prompt import text_of

BYTES = "iVBORw0KGgo="
URL = f"data:image/png;base64,{BYTES}"
SOURCE = {"type": "base64", "media_type": "image/png", "data": BYTES}
PDF = {"type": "document", "source": SOURCE | {"media_type": "application/pdf"}}
MEDIA = [
    ({"type": "image", "source": SOURCE}, "image"),
    ({"type": "image_url", "image_url": {"url": URL}}, "image"),
    ({"type": "input_image", "image_url": URL}, "image"),
    ({"type": "input_audio", "input_audio": {"data": BYTES, "format": "wav"}}, "audio"),
    ({"type": "video_url", "video_url": {"url": URL}}, "video"),
    ({"type": "input_file", "file_data": BYTES}, "file"),
    ({"type": "file", "file": {"file_data": BYTES}}, "file"),
    (PDF, "file"),
]
IMAGE = MEDIA[0][0]


def say(role, *content):
    return {"role": role, "content": list(content)}


def text(words):
    return {"type": "text", "text": words}


class Chat:
    def task(self, *history):
        return without_media(ChatRequest(messages=history).task())

    def step(self, result):
        call = {"id": "a", "function": {"name": "look"}}
        answer = {"role": "tool", "tool_call_id": "a", "content": result}
        return [say("user", text("Look.")), {"role": "assistant", "tool_calls": [call]}, answer]


class Responses:
    def task(self, *history):
        return without_media(ResponsesRequest(input=list(history)).task())

    def step(self, result):
        call = {"type": "function_call", "call_id": "a", "name": "look"}
        return [
            say("user", text("Look.")),
            call,
            {"type": "function_call_output", "call_id": "a", "output": result},
        ]


class Messages:
    def task(self, *history):
        return without_media(MessagesRequest(messages=history, max_tokens=9).task())

    def step(self, result, *beside):
        use = {"type": "tool_use", "id": "a", "name": "look"}
        answer = {"type": "tool_result", "tool_use_id": "a", "content": result}
        return [say("user", text("Look.")), say("assistant", use), say("user", answer, *beside)]


@pytest.fixture(params=[Chat, Responses, Messages])
def protocol(request):
    return request.param()


def texts(task):
    assert BYTES not in repr(task.prompt)
    return [text_of(message.content) for message in task.prompt.messages]


@pytest.mark.parametrize(("part", "modality"), MEDIA)
def test_media_become_a_note(protocol, part, modality):
    shown = say("user", text("See."), part)
    for history, at in [
        (protocol.step([text("See."), part]), 2),
        ([*protocol.step("Attached."), shown], 3),
        ([*protocol.step("Attached."), shown, shown], 4),
        ([shown, say("assistant", text("No.")), say("user", text("Why?"))], 0),
        ([shown, say("user", text("Never mind."))], 0),
    ]:
        task = protocol.task(*history)
        seen, note = texts(task)[at].split("\n")
        assert seen == "See." and modality in note.lower() and "left out" in note
        assert task.adjusted == {f"history.{modality}": "omitted"}


@pytest.mark.parametrize(("part", "modality"), MEDIA)
def test_media_that_the_user_has_just_attached_are_refused(protocol, part, modality):
    before = [*protocol.step([IMAGE]), say("assistant", text("Done."))]
    for after in ([], [say("system", text("Be brief."))]):
        with pytest.raises(ApiError, match="only text") as caught:
            protocol.task(*before, say("user", text("See."), part), *after)
        assert caught.value.param.endswith("[4].content[1]")


def test_a_prefill_does_not_hide_an_attachment():
    with pytest.raises(ApiError, match="only text"):
        Messages().task(say("user", IMAGE), say("assistant", text("It shows")))


def test_what_stands_beside_a_result_is_the_tools_too():
    task = Messages().task(*Messages().step([IMAGE], text("Go on."), PDF))
    assert texts(task)[3].startswith("Go on.\n[A file")
    assert task.adjusted == {"history.image": "omitted", "history.file": "omitted"}


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"type": "margin_note", "text": "Mind the gap."}, "Mind the gap."),
        ({"type": "margin_note", "id": 7, "content": [text("Mind the gap.")]}, "Mind the gap."),
        ({"type": "hologram", "data": BYTES}, "[Content of the type 'hologram' was left out.]"),
    ],
)
def test_an_unknown_part_becomes_its_text_or_a_note(protocol, part, expected):
    task = protocol.task(say("user", part))
    assert (texts(task), task.adjusted) == ([expected], {"history.other": "text"})


@pytest.mark.parametrize(
    "output",
    [
        {"type": "text", "value": "x"},
        [{"type": "file", "name": "a.txt", "data": "two words"}, {"type": "dir", "name": "b"}],
        {"type": "output_summary", "rows": [1, None], "genome": "ACGT" * 200},
    ],
)
def test_a_tools_own_json_is_its_text(protocol, output):
    task = protocol.task(*protocol.step(output))
    assert (json.loads(texts(task)[2]), task.adjusted) == (output, {"history.other": "text"})


@pytest.mark.parametrize(
    ("output", "modality"),
    [
        ({"content": [text("Kept."), {"type": "image", "data": BYTES, "mimeType": "image/png"}]}, "image"),
        ([text("Kept."), {"type": "audio", "data": BYTES}], "audio"),
        ({"title": "Kept.", "shots": [URL]}, "image"),
        ({"title": "Kept.", "resource": {"uri": "a.bin", "blob": BYTES}}, "file"),
        ({"type": "web_search_result", "title": "Kept.", "encrypted_content": BYTES}, "data"),
        ({"title": "Kept.", "screenshot": "iVBORw0KGgoAAAAN" + "Ab1/" * 200 + BYTES}, "image"),
        ({"title": "Kept.", "report": "JVBERi0xLjcK" + "Ab1/" * 200 + BYTES}, "file"),
        ([IMAGE | {"caption": "Kept."}], "image"),
        ({"type": "image_url", "image_url": {"url": URL, "alt": "Kept."}}, "image"),
        ({"type": "image", "source": "Kept.", "data": BYTES, "mimeType": "image/png"}, "image"),
        ({"type": "file", "file": {"filename": "Kept.", "file_data": BYTES}}, "file"),
    ],
)
def test_bytes_inside_a_tools_json_become_a_note(protocol, output, modality):
    task = protocol.task(*protocol.step(output))
    assert "Kept." in texts(task)[2] and task.adjusted[f"history.{modality}"] == "omitted"


@pytest.mark.parametrize(
    "source",
    [{"type": "text", "data": "High at noon."}, {"type": "content", "content": [text("High at noon.")]}],
)
def test_a_document_of_text_is_read(source):
    document = {"type": "document", "title": "Tides", "context": "From Brest.", "source": source}
    for history in ([say("user", document)], Messages().step([document])):
        task = Messages().task(*history)
        assert (texts(task)[-1], task.adjusted) == ("Tides\nFrom Brest.\nHigh at noon.", {})


def test_a_compaction_block_is_its_summary():
    summary = {"type": "compaction", "content": "We spoke of tides."}
    task = Messages().task(say("assistant", summary), say("user", text("Go on.")))
    assert [text.splitlines()[-1] for text in texts(task)] == ["We spoke of tides.", "Go on."]
    assert task.adjusted == {}
    assert (
        not Messages()
        .task(say("user", text("Sum up.")), say("assistant", summary))
        .prompt.continue_final_message
    )


def test_an_agents_message_is_a_users():
    item = {"type": "agent_message", "author": "/a", "content": [{"type": "input_text", "text": "Done."}]}
    (message,) = Responses().task(item).prompt.messages
    assert (message.role, text_of(message.content)) == ("user", "Done.")


@pytest.mark.parametrize(
    ("payload", "is_read"), [("Count the boats.", True), ("gAAAAABo" + "Zm9v" * 40, False)]
)
def test_an_agents_payload_is_read_unless_it_is_encrypted(payload, is_read):
    parts = [
        {"type": "input_text", "text": "Task:"},
        {"type": "encrypted_content", "encrypted_content": payload},
    ]
    (message,) = Responses().task({"type": "agent_message", "content": parts}).prompt.messages
    assert (
        (text_of(message.content) == f"Task:\n{payload}") == (payload in text_of(message.content)) == is_read
    )


@pytest.mark.parametrize(
    "item",
    [
        {"type": "compaction", "encrypted_content": BYTES},
        {"type": "mcp_list_tools", "id": "m", "tools": [{"name": "roll", "input_schema": {}}]},
        {"type": "future", "role": "critic", "name": {}, "input": [1], "call_id": 5},
    ],
)
def test_an_unknown_item_parts_no_call_from_its_result(item):
    question, call, output = Responses().step("Seen.")
    task = Responses().task(question, call, item, output)
    assert [message.role for message in task.prompt.messages] == ["user", "assistant", "tool", "user"]
    assert item["type"] in texts(task)[3] and task.adjusted == {"history.other": "text"}


SCREENSHOT = {"type": "computer_screenshot", "image_url": URL}
OUTPUTS = [{"type": "logs", "logs": "42"}, {"type": "image", "url": URL}]


@pytest.mark.parametrize(
    ("items", "asked", "answered"),
    [
        (
            [{"type": "file_search_call", "id": "a", "queries": ["tide"], "results": [{"text": "Noon"}]}],
            "tide",
            "Noon",
        ),
        (
            [{"type": "web_search_call", "id": "a", "action": {"query": "tide"}, "status": "completed"}],
            "tide",
            "completed",
        ),
        ([{"type": "code_interpreter_call", "id": "a", "code": "6*7", "outputs": OUTPUTS}], "6*7", "42"),
        (
            [{"type": "image_generation_call", "id": "a", "revised_prompt": "A cat", "result": BYTES}],
            "cat",
            "image",
        ),
        (
            [{"type": "mcp_call", "id": "a", "name": "roll", "arguments": '{"d": 6}', "error": "No dice"}],
            "6",
            "Error: No dice",
        ),
        (
            [
                {"type": "computer_call", "call_id": "a", "actions": [{"type": "click"}]},
                {"type": "computer_call_output", "call_id": "a", "output": SCREENSHOT},
            ],
            "click",
            "An image",
        ),
        (
            [
                {"type": "program", "call_id": "a", "code": "6*7"},
                {"type": "program_output", "call_id": "a", "result": "42"},
            ],
            "6*7",
            "42",
        ),
        (
            [
                {"type": "apply_patch_call", "call_id": "a", "operation": {"path": "b.py"}},
                {"type": "apply_patch_call_output", "call_id": "a", "status": "failed"},
            ],
            "b.py",
            "failed",
        ),
    ],
)
def test_a_hosted_call_keeps_what_was_asked_and_answered(items, asked, answered):
    task = Responses().task(say("user", text("Go.")), *items)
    _, turn, result = task.prompt.messages
    (call,) = turn.tool_calls
    assert asked in json.dumps(call.arguments) and answered in texts(task)[2]
    assert call.id == result.call_id == "a"
