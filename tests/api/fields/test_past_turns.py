"""Every spelling of past reasoning and of a prefill is read, and what can't be is reported."""

import pytest

from app.api.chat.request import ChatRequest
from app.api.fields.past_reasoning import encode_reasoning
from app.api.messages.request import MessagesRequest
from app.api.responses.request import ResponsesRequest
from app.prompt import text_of
from tests.prompt.samples import call, parts, say

ASK = say("user", "Go.")
THOUGHT = "Try amber."
UNREAD = {"history.reasoning": "omitted"}
THINKING = {"type": "thinking", "thinking": THOUGHT, "signature": "EqQB"}
DETAIL = {"type": "reasoning.text", "text": THOUGHT}
SUMMARY = {"type": "reasoning.summary", "summary": "Colours."}
REDACTED = {"type": "redacted_thinking", "data": "EqQB"}


def chat(*messages, **fields):
    return ChatRequest(messages=messages, **fields).task()


def responses(*items, **fields):
    return ResponsesRequest(input=list(items), **fields).task()


def anthropic(*messages, **fields):
    return MessagesRequest(messages=messages, max_tokens=9, **fields).task()


def answer(task):
    message = task.prompt.messages[1]
    return message.reasoning, text_of(message.content)


@pytest.mark.parametrize(
    ("fields", "reasoning", "adjusted"),
    [
        ({"thinking_blocks": [THINKING]}, THOUGHT, {}),
        ({"thinking_blocks": [THINKING, THINKING]}, f"{THOUGHT}\n{THOUGHT}", {}),
        ({"thinking_blocks": [REDACTED, THINKING]}, THOUGHT, UNREAD),
        ({"thinking_blocks": [], "reasoning_details": None}, None, {}),
        ({"reasoning_details": [SUMMARY, DETAIL], "reasoning_content": ""}, THOUGHT, {}),
        ({"reasoning_details": [SUMMARY]}, "Colours.", {}),
        ({"reasoning_details": [DETAIL | {"text": text, "index": 0} for text in THOUGHT]}, THOUGHT, {}),
        ({"reasoning_details": [{"type": "reasoning.encrypted", "data": "gAAA"}]}, None, UNREAD),
        ({"reasoning_details": [7, {"type": "reasoning.future"}]}, None, UNREAD),
        ({"reasoning": THOUGHT, "thinking": THOUGHT, "reasoning_details": [DETAIL]}, THOUGHT, {}),
        ({"reasoning_content": THOUGHT * 2, "thinking_blocks": [THINKING, THINKING]}, THOUGHT * 2, {}),
        ({"reasoning_content": THOUGHT, "thinking": "Try jade."}, THOUGHT, UNREAD),
    ],
)
def test_reasoning_in_a_chat_messages_fields(fields, reasoning, adjusted):
    task = chat(ASK, say("assistant", "Done.", **fields), ASK)
    assert (answer(task), task.adjusted) == ((reasoning, "Done."), adjusted)
    assert not task.prompt.messages[1].extra


@pytest.mark.parametrize("protocol", [chat, responses, anthropic])
@pytest.mark.parametrize(
    ("part", "reasoning"),
    [
        (THINKING, THOUGHT),
        ({"type": "thinking", "thinking": "", "signature": encode_reasoning(THOUGHT)}, THOUGHT),
        ({"type": "reasoning", "text": THOUGHT}, THOUGHT),
        ({"type": "reasoning", "reasoning": THOUGHT}, THOUGHT),
        ({"type": "reasoning_text", "text": THOUGHT}, THOUGHT),
        ({"type": "thinking", "thinking": "", "signature": "EqQB"}, None),
        (REDACTED, None),
    ],
)
def test_reasoning_among_an_answers_parts(protocol, part, reasoning):
    task = protocol(ASK, say("assistant", [part, *parts("Done.")]), ASK)
    read, content = answer(task)
    assert (read or None, content, task.adjusted) == (reasoning, "Done.", {} if reasoning else UNREAD)


@pytest.mark.parametrize("fields", [{"id": "rs_1", "summary": []}, {"encrypted_content": "gAAA"}])
def test_a_reasoning_item_that_cannot_be_read_is_reported(fields):
    task = responses(ASK, {"type": "reasoning", **fields}, say("assistant", "Done."), ASK)
    assert (answer(task), task.adjusted) == ((None, "Done."), UNREAD)


@pytest.mark.parametrize("key", ["prefix", "partial"])
def test_a_marked_message_is_continued_only_where_it_can_be(key):
    marked = say("assistant", "Once", **{key: True})
    task = chat(ASK, marked)
    assert (task.prompt.continue_final_message, answer(task), task.adjusted) == (True, (None, "Once"), {})
    assert not chat(ASK, marked | {key: False}).prompt.continue_final_message
    for rest in ([marked, ASK], [marked | {"tool_calls": [call("a", "{}")]}], [ASK | {key: True}]):
        task = chat(ASK, *rest)
        assert (task.prompt.continue_final_message, task.adjusted) == (False, {f"messages.{key}": "false"})
        assert not task.prompt.messages[1].extra


def test_a_last_message_that_has_only_reasoning_is_continued():
    cut = say("assistant", None, reasoning_content=THOUGHT)
    for task in (
        chat(ASK, cut),
        chat(ASK, say("assistant", [THINKING])),
        anthropic(ASK, say("assistant", [THINKING])),
        responses(ASK, {"type": "reasoning", "content": THOUGHT}),
    ):
        assert (task.prompt.continue_final_message, answer(task)) == (True, (THOUGHT, ""))
    for task in (
        chat(ASK, cut | {"content": "Done."}),
        chat(ASK, cut, continue_final_message=False),
        chat(ASK, cut, add_generation_prompt=False),
    ):
        assert not task.prompt.continue_final_message


def thought(text, status="completed"):
    return {"type": "reasoning", "content": text, "status": status}


def said(text, status="incomplete"):
    return say("assistant", text, status=status)


@pytest.mark.parametrize(
    ("items", "final", "continued"),
    [
        ([said("Once")], (None, "Once"), True),
        ([thought("Hm."), said("Once", "in_progress")], ("Hm.", "Once"), True),
        ([thought("First I", "incomplete")], ("First I", ""), True),
        ([said("On"), said("ce u"), said("pon")], (None, "Once upon"), True),
        ([said("On"), said("ce.", "completed")], (None, "Once."), False),
        (
            [thought("Fir", "incomplete"), thought("st."), said("Six.", "completed")],
            ("First.", "Six."),
            False,
        ),
        ([thought("Hm.")], ("Hm.", ""), False),
        # Each of these messages is the content fallback of a reply that was cut in its reasoning.
        ([thought("Hm.\nFir"), said("Fir")], ("Hm.\nFir", ""), True),
        ([thought("Hm.\nFir"), said("Fir"), thought("st I"), said("st I")], ("Hm.\nFirst I", ""), True),
    ],
)
def test_an_unfinished_item_is_continued(items, final, continued):
    task = responses(ASK, *items)
    assert (answer(task), task.prompt.continue_final_message, task.adjusted) == (final, continued, {})


def test_an_unfinished_item_that_cannot_be_continued_ends_its_turn():
    past_call = {"type": "function_call", "call_id": "a", "name": "tide"}
    for task in (
        responses(ASK, past_call, said("Once")),
        responses(ASK, said("Once", "completed"), thought("But", "incomplete")),
        responses(ASK, said('{"a'), text={"format": {"type": "json_object"}}),
    ):
        assert (task.prompt.continue_final_message, task.adjusted) == (False, {"input.status": "completed"})
    for task in (responses(ASK, said("Once"), ASK), responses(ASK, said([], "in_progress"))):
        assert (task.prompt.messages[-1].role, task.prompt.continue_final_message) == ("user", False)


@pytest.mark.parametrize("outcome", ["repaired", "cut", "broken"])
def test_a_call_may_come_back_with_its_outcome(outcome):
    arguments, mark = '{"port": "Br', {"outcome": outcome}
    item = {"type": "function_call", "call_id": "a", "name": "tide", "arguments": arguments}
    use = {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Br"}}
    for task in (
        chat(ASK, say("assistant", None, tool_calls=[call("a", arguments) | mark]), ASK),
        responses(ASK, item | mark | {"status": "incomplete"}),
        anthropic(ASK, say("assistant", [use | mark]), ASK),
    ):
        (past,) = task.prompt.messages[1].tool_calls
        assert "Br" in str(past.arguments) and outcome not in repr(task.prompt)
        assert (task.prompt.continue_final_message, task.adjusted) == (False, {})
