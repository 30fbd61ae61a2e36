import pytest

from app.api.fields.thinking_fields import ThinkingFields
from app.generation.task import ThinkingPolicy
from tests.support.chat import CHAT
from tests.support.replay import REPORT, read_report, saying


@pytest.mark.parametrize(
    ("fields", "policy"),
    [
        ({}, ThinkingPolicy()),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, ThinkingPolicy("on", budget=9)),
        ({"thinking": {"type": "adaptive"}}, ThinkingPolicy("model")),
        ({"thinking": {"enabled": False}}, ThinkingPolicy("off")),
        ({"thinking": {"budget_tokens": 9}}, ThinkingPolicy("on", budget=9)),
        ({"thinking": False}, ThinkingPolicy("off")),
        ({"think": "High"}, ThinkingPolicy("on", "high")),
        ({"think": "false"}, ThinkingPolicy("off")),
        ({"reasoning": {"effort": "low", "exclude": True}}, ThinkingPolicy("on", "low", hidden=True)),
        ({"reasoning": {"max_tokens": 5}}, ThinkingPolicy("on", budget=5)),
        ({"reasoning": {"summary": "auto"}}, ThinkingPolicy()),
        ({"thinking_budget": 3}, ThinkingPolicy(budget=3)),
        ({"chat_template_kwargs": {"thinking": "false"}}, ThinkingPolicy("off")),
        ({"chat_template_kwargs": {"reasoning_effort": "max"}}, ThinkingPolicy("on", "max")),
        # For each part, the higher row wins.
        ({"chat_template_kwargs": {"enable_thinking": True}, "thinking": False}, ThinkingPolicy("on")),
        ({"thinking": {"enable": True}, "reasoning_effort": "none"}, ThinkingPolicy("on")),
        ({"enable_thinking": False, "reasoning_effort": "high"}, ThinkingPolicy("off")),
        ({"thinking": True, "reasoning_effort": "low", "thinking_budget": 4}, ThinkingPolicy("on", "low", 4)),
        ({"thinking": {"budget_tokens": 1}, "enable_thinking": False}, ThinkingPolicy("off", budget=1)),
        ({"reasoning": {"max_tokens": 2}, "thinking_token_budget": 3}, ThinkingPolicy("on", budget=2)),
        ({"reasoning": {"exclude": False}, "include_reasoning": False}, ThinkingPolicy(hidden=False)),
    ],
)
def test_policy(fields, policy):
    assert ThinkingFields(**fields).thinking_policy() == policy


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"thinking": "maybe"}, "thinking"),
        ({"thinking": {"type": "sometimes"}}, "thinking.type"),
        ({"thinking": {"mode": "on"}}, "thinking"),
        ({"thinking": {"type": "enabled", "enable": False}}, "thinking"),
        ({"thinking": {"budget_tokens": -2}}, "thinking.budget_tokens"),
        ({"think": "hard"}, "think"),
        ({"reasoning": {"effort": 3}}, "reasoning.effort"),
        ({"reasoning_effort": "ultra"}, "reasoning_effort"),
        ({"thinking_budget": True}, "thinking_budget"),
        ({"chat_template_kwargs": {"enable_thinking": "perhaps"}}, "chat_template_kwargs.enable_thinking"),
    ],
)
def test_a_value_that_means_nothing_is_refused_by_name(xml, fields, param):
    response = xml.http.post(CHAT, json={"messages": saying("x"), **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_the_switch_reaches_the_template_under_the_name_that_it_reads(xml):
    reply = xml.chat([{"role": "user", "content": REPORT}], chat_template_kwargs={"thinking": "false"})
    assert read_report(reply["choices"][0]["message"]["content"])["prompt"].rstrip().endswith("</think>")


def test_the_operators_cap_is_reported(keyed):
    response = keyed.http.post(CHAT, json={"messages": saying("<think>a</think>b"), "thinking_budget": 9000})
    assert response.headers["x-request-adjusted"] == "thinking_budget=5000"
    message = response.json()["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"] == "a"
