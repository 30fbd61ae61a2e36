"""A prompt is the same whatever the server has seen before."""

import itertools
import json
import random
from datetime import datetime
from unittest.mock import patch

import pytest

from app.api.chat.request import ChatRequest
from app.api.fields import parsing
from app.prompt import PromptError
from tests.prompt.generators import Generator
from tests.prompt.samples import ALL_TEMPLATES, TIDE, call, chat, say

_scopes = map(str, itertools.count())


@pytest.fixture(autouse=True)
def clock():
    with patch("app.prompt.template.jinja_sandbox.datetime") as clock:
        clock.now.return_value = datetime(2030, 1, 1)
        yield clock


def outcome(builder, body, scope, thinking):
    request = parsing.parse_resent(json.dumps(body).encode(), ChatRequest, scope.encode())
    try:
        return builder.build(request.task().prompt, scope=scope, thinking=thinking)
    except PromptError as error:
        return error.message


def last_warm_prompt(builder, requests, thinking=None):
    """Fails unless each prompt of this session equals the one that empty caches give."""
    scope = next(_scopes)
    for body in requests:
        warm = outcome(builder, body, scope, thinking)
        assert warm == outcome(builder, body, next(_scopes), thinking)
    return warm


@pytest.mark.sampled(12)
@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_warm_prompts_equal_cold_ones(builder_for, monkeypatch, name):
    monkeypatch.setattr(parsing, "_SMALLEST_BODY", 0)
    rng = random.Random(name)
    for _ in range(2):
        generator = Generator(rng)
        fields = {
            "tools": rng.choice([None, [TIDE], [generator.tool(), TIDE, generator.tool()]]),
            "chat_template_kwargs": rng.choice([{}, {"preserve_thinking": True, "clear_thinking": False}]),
        }
        requests = ({"messages": messages, **fields} for messages in generator.long_session(requests=12))
        last_warm_prompt(builder_for(name), requests, thinking=rng.choice([None, True, False]))


def test_a_question_far_back_decides_whether_the_newest_reasoning_is_shown(builder_for):
    """Qwen3's template doesn't count a user message in `<tool_response>` tags as a question."""

    def step(number, **fields):
        calls = [call(f"call{number}", "{}")]
        return [
            say("assistant", None, tool_calls=calls, **fields),
            say("tool", "r", tool_call_id=f"call{number}"),
        ]

    old = []
    for question in ("pad " * 1200, "q", "q", "task"):
        old += [say("user", question), say("assistant", "a")]
    old += [say("user", "<tool_response>\nr\n</tool_response>"), *step(1), *step(2)]
    requests = [{"messages": each, "tools": [TIDE]} for each in (old, old + step(3, reasoning="THOUGHT"))]
    assert "<think>\nTHOUGHT\n</think>" in last_warm_prompt(builder_for("qwen3"), requests).text


@pytest.mark.parametrize(("before", "after"), [(1, True), (1, 1.0), ({"a": 1, "b": 2}, {"b": 2, "a": 1})])
@pytest.mark.parametrize("name", ["gptoss", "qwen3"])
def test_tools_that_python_takes_for_equal_are_kept_apart(builder_for, name, before, after):
    def request(default):
        parameters = {"type": "object", "properties": {"days": {"default": default}}}
        tool = {"type": "function", "function": {"name": "tide", "parameters": parameters}}
        return {"messages": [say("user", "pad " * 1200)], "tools": [tool]}

    last_warm_prompt(builder_for(name), map(request, [before, after]))


def test_a_new_day_renews_the_date(builder_for, clock):
    builder = builder_for("{{ strftime_now('%F') }}{% for m in messages %}{{ m.content }}{% endfor %}")
    for day in (1, 2):
        clock.now.return_value = datetime(2030, 1, day)
        assert builder.build(chat([say("user", "Hi.")])).text.startswith(f"2030-01-0{day}")
