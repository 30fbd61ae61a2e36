import pytest

from app.generation.task import ThinkingPolicy
from app.settings import Settings


@pytest.mark.parametrize(
    ("thinking", "flags", "reads_effort", "budget"),
    [
        (ThinkingPolicy(), {}, False, None),
        (ThinkingPolicy(effort="minimal"), {}, False, 256),
        (ThinkingPolicy(effort="medium"), {}, False, 4096),
        (ThinkingPolicy(effort="high"), {}, False, None),
        (ThinkingPolicy(effort="low"), {}, True, None),
        (ThinkingPolicy(effort="low", budget=7), {}, False, 7),
        (ThinkingPolicy(effort="low", budget=-1), {}, False, None),
        (ThinkingPolicy(effort="high"), {"effort_budgets": '{"high": 9000}'}, False, 9000),
        (ThinkingPolicy(effort="low"), {"effort_budgets": '{"low": -1}'}, False, None),
        (ThinkingPolicy(budget=-1), {"max_thinking_tokens": 50}, False, 50),
        (ThinkingPolicy(budget=0), {"max_thinking_tokens": 50}, False, 0),
        (ThinkingPolicy(), {"max_thinking_tokens": 50}, True, 50),
    ],
)
def test_budget(thinking, flags, reads_effort, budget):
    assert thinking.token_budget(Settings(**flags), reads_effort) == budget


@pytest.mark.parametrize(
    ("thinking", "flags", "max_tokens", "reserve"),
    [
        (ThinkingPolicy(), {}, 40, 10),
        (ThinkingPolicy(effort="low"), {}, 100_000, 1024),
        (ThinkingPolicy(), {}, None, 0),
        (ThinkingPolicy(budget=8), {}, 40, 0),
        (ThinkingPolicy(budget=-1), {}, 40, 0),
        (ThinkingPolicy(), {"answer_reserve": 0}, 40, 0),
    ],
)
def test_answer_reserve(thinking, flags, max_tokens, reserve):
    assert thinking.answer_reserve(Settings(**flags), max_tokens) == reserve


def test_the_default_applies_only_where_the_request_is_silent():
    off = Settings(default_thinking="off")
    assert [ThinkingPolicy(mode).switch(off) for mode in (None, "on", "model")] == [False, True, None]
