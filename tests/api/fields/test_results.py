"""A tool's result reaches the model whole, unless it is parts or has media in it."""

import json
import random

import pytest

from app.prompt import TextPart, text_of
from tests.api.fields.test_left_out import Chat, Messages, Responses, text
from tests.prompt.conftest import make_builder

KEYS = [
    *("text", "type", "content", "data", "url", "image", "file", "source", "title", "blob", "image_url"),
    *("encrypted_content", "encrypted_index", "encrypted_at", "refusal", "annotations", "citations"),
    *("cache_control", "mimeType", "file_id", "document", "audio", "base64", "thinking", "value"),
]
# The first three are types of text parts.
TYPES = [
    "text",
    "output_text",
    "refusal",
    "search_result",
    "document",
    "file",
    "image",
    "audio",
    "base64",
    "dir",
]


@pytest.fixture(params=[Chat, Responses, Messages])
def protocol(request):
    return request.param()


@pytest.fixture(scope="module")
def builder():
    """This template puts nothing between two parts."""
    return make_builder("qwen3_6")


def read(protocol, result):
    task = protocol.task(*protocol.step(result))
    return task.prompt.messages[-1].content, task.adjusted


def any_json(rng, depth=0):
    roll = rng.random() + depth / 6
    if roll < 0.55:
        members = {key: any_json(rng, depth + 1) for key in rng.sample(KEYS, rng.randint(0, 3))}
        if rng.random() < 0.5:
            members |= {"type": rng.choice(TYPES), "text": f"W{rng.randrange(10**6)}W"}
        # One key that no part has is what tells data from a part.
        return members | {"rank": 0} if members.get("type") in TYPES[:3] else members
    if roll < 0.75:
        return [any_json(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    letters = "".join(rng.choices("ACGTacgt", k=rng.choice([8, 640])))
    return rng.choice([letters, letters, "https://a.example/cat.png", "a.txt", 0, 2.5, True, False])


def test_every_key_and_value_is_in_the_prompt(protocol, builder):
    rng = random.Random(0)
    for _ in range(150):
        result = any_json(rng)
        compact = result if isinstance(result, str) else json.dumps(result, separators=(",", ":"))
        for sent, shown in ((result, compact), (json.dumps(result), json.dumps(result))):
            task = protocol.task(*protocol.step(sent))
            assert f"<tool_response>\n{shown}\n</tool_response>" in builder.build(task.prompt).text
            assert "omitted" not in task.adjusted.values()


@pytest.mark.parametrize(
    "result",
    [
        [{"text": "First hit", "url": "https://a.example/1", "score": 0.9}, {"text": "Second"}],
        {"text": "Hello"},
        ["a.txt", "b.txt"],
        [[1, 2], None],
        list(range(3000)),
        {"encrypted_at": "2026-01-01", "encrypted_content": "c2VjcmV0"},
        [{"type": "file", "file": "a.txt", "size": 3}, {"type": "file", "file_id": "f1"}],
        [{"type": "text"}, {"type": "input_image"}],
        {"type": "text", "text": "Hi", "annotations": [{"url": "https://a.example"}]},
        {"type": "image", "image": "nginx:latest"},
        {"type": "file", "data": "hello", "blob": "a94a8fe5ccb19ba61c4c0873d391e987982fbbd3"},
        {"type": "search_result", "title": "Tides", "url": "https://a.example", "content": "High."},
        {"type": "search_result", "content": 5},
        {"type": "document", "source": {"type": "text", "data": "High.", "page": 2}},
        {"help": "data:image/png;base64, is how such a URL begins"},
    ],
    ids=lambda result: str(result)[:40],
)
def test_data_that_looks_like_a_part_or_like_bytes_is_json(protocol, result):
    content, adjusted = read(protocol, result)
    assert json.loads(content) == result and "omitted" not in adjusted.values()


def test_a_part_may_have_keys_that_say_nothing(protocol):
    part = text("High.") | {"cache_control": {"type": "ephemeral"}, "annotations": [], "_meta": None}
    assert read(protocol, [part]) == ([TextPart("High.")], {})


def test_a_search_result_is_its_text(protocol):
    found = {"type": "search_result", "title": "Tides", "source": "Brest", "content": [text("High.")]}
    content, adjusted = read(protocol, [found | {"citations": {"enabled": True}}])
    assert (text_of(content), adjusted) == ("Tides\nBrest\nHigh.", {})


def test_data_between_parts_stays_apart(protocol):
    assert read(protocol, [text("1"), 2, 3, text("4"), {"text": "5"}])[0] == '1\n[2,3]\n4\n{"text":"5"}'
