"""What the engine is given for a request."""

import pytest

from app.engine.thinking_limit import LIMIT_KEY, UNLIMITED
from app.generation.planning import cache_salt
from app.generation.task import Caller, Task
from app.keys import Key
from tests.support.chat import CHAT, PUT
from tests.support.replay import REPORT, read_report, saying


def given(server, **fields):
    choices = server.chat([{"role": "user", "content": REPORT}], **fields)["choices"]
    texts = [each["message"].get("reasoning_content") or each["message"]["content"] for each in choices]
    return [read_report(text)["sampling"] for text in texts]


def test_the_models_defaults_fill_what_a_request_leaves_out(hermes):
    (default,), (own,) = given(hermes), given(hermes, temperature=1)
    assert (default["temperature"], default["top_p"], default["extra_args"]) == (0.6, 0.95, None)
    assert (own["temperature"], own["top_p"]) == (1.0, 0.95)


@pytest.mark.parametrize(
    ("seed", "seeds"), [(7, [7, 8, 9]), (-2, [-2, 0, 1]), (2**63 - 2, [2**63 - 2, 2**63 - 1, -(2**63)])]
)
def test_each_choice_has_its_own_seed(hermes, seed, seeds):
    assert [each["seed"] for each in given(hermes, seed=seed, n=3)] == seeds


@pytest.mark.parametrize(
    ("fields", "budget", "close_by"),
    [
        ({"thinking_budget": 8, "max_tokens": 8000}, 8, UNLIMITED),
        ({"reasoning_effort": "low"}, 1024, UNLIMITED),
        ({"max_tokens": 8000}, UNLIMITED, 8000 - 1024 - 1),
        ({"max_tokens": 4000, "reasoning_effort": "minimal"}, 256, 4000 - 1000 - 1),
    ],
)
def test_thinking_limits(hermes, xml, fields, budget, close_by):
    for server, starts_open in ((hermes, False), (xml, True)):
        # Both limits leave room for the newline before the closer.
        assert given(server, **fields)[0]["extra_args"][LIMIT_KEY][2:] == [
            starts_open,
            budget - 1,
            close_by - 1,
        ]


def test_a_call_ends_the_thinking_only_where_tools_are_offered(hermes):
    def sent(**fields):
        return given(hermes, thinking_budget=8, **fields)[0]["extra_args"][LIMIT_KEY]

    assert sent() == sent(tools=[PUT], tool_choice="none") != sent(tools=[PUT])


def test_no_limit_once_the_prompt_has_closed_the_block(xml):
    assert given(xml, thinking=False, thinking_budget=8)[0]["extra_args"] is None


def test_the_salt_is_of_the_keys_cache_and_the_requests_own():
    callers = [Caller(Key(cache_owner=bytes([n]) * 32), "id", 0) for n in (1, 2)]
    tasks = [Task(prompt=["a"], cache_salt=salt) for salt in (None, "mine")]
    assert len({cache_salt(task, caller) for task in tasks for caller in callers}) == 4


@pytest.mark.parametrize("side", ["left", "right"])
def test_text_far_past_the_context_is_truncated_when_that_is_asked(hermes, monkeypatch, side):
    monkeypatch.setattr(hermes.core.model, "longest_piece", 2)  # So that a short text is far past it.
    text = " ".join(map(str, range(20_000)))
    fields = {"truncate_prompt_tokens": 100, "truncation_side": side, "max_tokens": 1}
    for path, name, given in (
        ("/v1/completions", "prompt", lambda text: text),
        ("/v1/chat/completions", "messages", lambda text: [{"role": "user", "content": text}]),
    ):
        assert hermes.http.post(path, json={name: given(text)}).status_code == 400
        short = text[-2000:] if side == "left" else text[:2000]
        for each in (text, short):
            hermes.post(path, **{name: given(each)}, **fields)
        *_, cut, expected = hermes.core.stub.received
        assert list(cut.prompt_token_ids) == list(expected.prompt_token_ids)
        assert len(cut.prompt_token_ids) == 100


def prefilled(prefill, **fields):
    messages = [*saying('{"a": 1}'), {"role": "assistant", "content": prefill}]
    return {"messages": messages, "continue_final_message": True, **fields}


@pytest.mark.parametrize("thinking", [True, False])
def test_a_budget_holds_for_reasoning_that_a_prefill_has_opened(hermes, xml, thinking):
    for server in (hermes, xml):
        server.post(CHAT, **prefilled("<think>\nFirst I", thinking=thinking, thinking_budget=8))
        limit = server.core.stub.received[-1].sampling_params.extra_args[LIMIT_KEY]
        assert limit[2:4] == [True, 7]


@pytest.mark.parametrize(
    ("prefill", "form", "status"),
    [
        ("Grade:", {"choice": ["A"]}, 200),
        ("Grade:", {"regex": "[A-C]"}, 200),
        ("Grade:", {"grammar": 'root ::= "A"'}, 200),
        ("<think>\nFirst I", {"json": {}}, 200),
        ("<think>\n\n</think>\n\n", {"json": {}}, 200),
        ("{", {"json": {}}, 400),
        ("<think>\n\n</think>\n\n{", {"json": {}}, 400),
    ],
)
def test_only_json_cannot_follow_the_text_of_a_prefill(xml, prefill, form, status):
    assert xml.http.post(CHAT, json=prefilled(prefill, structured_outputs=form)).status_code == status
