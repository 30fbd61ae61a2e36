import pytest

from app.generation.thinking import Thinking
from app.settings import Settings


@pytest.mark.parametrize(
    ("thinking", "flags", "reads_effort", "budget"),
    [
        (Thinking(), {}, False, None),
        (Thinking(effort="minimal"), {}, False, 256),
        (Thinking(effort="medium"), {}, False, 4096),
        (Thinking(effort="high"), {}, False, None),
        (Thinking(effort="low"), {}, True, None),
        (Thinking(effort="low", budget=7), {}, False, 7),
        (Thinking(effort="low", budget=-1), {}, False, None),
        (Thinking(effort="high"), {"effort_budgets": '{"high": 9000}'}, False, 9000),
        (Thinking(effort="low"), {"effort_budgets": '{"low": -1}'}, False, None),
        (Thinking(budget=-1), {"max_thinking_tokens": 50}, False, 50),
        (Thinking(budget=0), {"max_thinking_tokens": 50}, False, 0),
        (Thinking(), {"max_thinking_tokens": 50}, True, 50),
    ],
)
def test_budget(thinking, flags, reads_effort, budget):
    assert thinking.token_budget(Settings(**flags), reads_effort) == budget


@pytest.mark.parametrize(
    ("thinking", "flags", "max_tokens", "reserve"),
    [
        (Thinking(), {}, 40, 10),
        (Thinking(effort="low"), {}, 100_000, 1024),
        (Thinking(), {}, None, 0),
        (Thinking(budget=8), {}, 40, 0),
        (Thinking(budget=-1), {}, 40, 0),
        (Thinking(), {"answer_reserve": 0}, 40, 0),
    ],
)
def test_answer_reserve(thinking, flags, max_tokens, reserve):
    assert thinking.answer_reserve(Settings(**flags), max_tokens) == reserve


def test_the_default_applies_only_where_the_request_is_silent():
    off = Settings(default_thinking="off")
    assert [Thinking(mode).switch(off) for mode in (None, "on", "model")] == [False, True, None]
