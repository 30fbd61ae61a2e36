"""The model writes its own summary, and then has nothing but that."""

import pytest

from tests.support.protocols import MESSAGES, RESPONSES

HISTORY = [
    {"role": "user", "content": "My boat is called Tern."},
    {"role": "assistant", "content": "Noted."},
    {"role": "user", "content": "What colour is the sea?"},
    {"role": "assistant", "content": "The sea is blue."},
]
QUESTION = {"role": "user", "content": "What is my boat called?"}


@pytest.mark.slow
def test_a_fact_from_before_the_route_was_called(granite):
    compacted = granite.post(f"{RESPONSES}/compact", input=HISTORY, temperature=0)["output"]
    reply = granite.openai.responses.create(input=[*compacted, QUESTION], temperature=0, max_output_tokens=30)
    assert "Tern" in reply.output_text


@pytest.mark.slow
def test_a_fact_from_before_a_threshold(granite):
    edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 50}}
    fields = {"temperature": 0, "max_tokens": 30}
    thanks = {"role": "user", "content": "Thank you."}
    first = granite.post(
        MESSAGES, messages=[*HISTORY, thanks], context_management={"edits": [edit]}, **fields
    )
    assert [block["type"] for block in first["content"]] == ["compaction", "text"]
    reply = granite.post(
        MESSAGES, messages=[{"role": "assistant", "content": first["content"]}, QUESTION], **fields
    )
    assert "Tern" in reply["content"][0]["text"]
