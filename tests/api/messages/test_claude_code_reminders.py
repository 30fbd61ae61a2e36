"""Claude Code's notes beside a tool's result must not end the turn, or the template drops its reasoning."""

import pytest

from tests.support.protocols import MESSAGES, prompt_of
from tests.support.replay import REPORT

THINKING = {"type": "thinking", "thinking": "Too bright.", "signature": ""}
USE = {"type": "tool_use", "id": "call_1", "name": "dim", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "call_1", "content": "Dimmed."}
REMINDER = "<system-reminder>\nIt is late.\n</system-reminder>"
JOINED = f"<tool_response>\nDimmed.\n\n{REMINDER}\n</tool_response>"


def text(words):
    return {"type": "text", "text": words}


def prompt_after(server, *contents):
    messages = [
        {"role": "user", "content": [text(REMINDER), text(REPORT)]},
        {"role": "assistant", "content": [THINKING, USE]},
        *({"role": "user", "content": content} for content in contents),
    ]
    return prompt_of(server, MESSAGES, messages=messages)


@pytest.mark.parametrize(
    "contents", [[[RESULT, text(REMINDER)]], [[text(REMINDER), RESULT]], [[RESULT], [text(REMINDER)]]]
)
def test_a_reminder_joins_the_result(xml, contents):
    prompt = prompt_after(xml, *contents)
    assert JOINED in prompt and "Too bright." in prompt
    assert f"<|im_start|>user\n{REMINDER}" in prompt


@pytest.mark.parametrize("words", ["Stop.", f"{REMINDER} Stop.", f"{REMINDER} Stop. {REMINDER}"])
def test_what_the_user_typed_stays_the_users(xml, words):
    prompt = prompt_after(xml, [RESULT, text(REMINDER), text(words)])
    assert f"{JOINED}<|im_end|>\n<|im_start|>user\n{words}<|im_end|>" in prompt
