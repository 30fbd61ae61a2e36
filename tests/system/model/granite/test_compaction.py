"""The model writes its own summary, and then has nothing but that."""

import pytest

from tests.support.protocols import MESSAGES, RESPONSES

pytestmark = pytest.mark.slow

# By the answer: a statement, and the question about it.
FACTS = {
    "Tern": ("My boat is called Tern.", "What is my boat called?"),
    "Biscuit": ("My dog is called Biscuit.", "What is my dog called?"),
    "738": ("My name is Ingrid and my locker number is 738.", "What is my locker number?"),
    "Osric": ("The lighthouse keeper's name is Osric.", "What is the lighthouse keeper's name?"),
    "db7": ("The database host is db7.internal.", "What is the database host?"),
    "Amara": ("My daughter's name is Amara and she is nine.", "What is my daughter's name?"),
}
LATER = ["Noted.", "What colour is the sea?", "The sea is blue.", "Name a bird.", "The gull is a bird."]


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def through_the_route(granite, statement, question):
    compacted = granite.post(f"{RESPONSES}/compact", input=chat(statement, *LATER), temperature=0)["output"]
    history = [*compacted, *chat(question)]
    return granite.openai.responses.create(input=history, temperature=0, max_output_tokens=20).output_text


def past_a_threshold(granite, statement, question):
    edits = {"edits": [{"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 50}}]}
    history = chat(statement, *LATER, question)
    reply = granite.post(MESSAGES, messages=history, context_management=edits, temperature=0, max_tokens=20)
    assert [block["type"] for block in reply["content"]] == ["compaction", "text"]
    return reply["content"][1]["text"]


@pytest.mark.parametrize("ask", [through_the_route, past_a_threshold])
def test_it_recalls_facts_from_before_a_compaction(granite, ask):
    """A model of this size declines some such questions even with the whole history."""
    recalled = [answer for answer, texts in FACTS.items() if answer in ask(granite, *texts)]
    print(f"{len(recalled)} of {len(FACTS)} facts recalled")
    assert len(recalled) >= len(FACTS) / 2
