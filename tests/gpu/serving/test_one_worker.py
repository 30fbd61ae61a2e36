"""From HTTP to the sampled token, on vLLM's Qwen3, its attention kernel and its GPU worker."""

from functools import partial

import pytest

from tests.gpu.serving import tiny_models
from tests.gpu.serving.harness import (
    GENERATING,
    TOLERANCE,
    ask,
    assert_counted,
    assert_greedy,
    assert_limited,
    assert_prompt_scored,
    limits,
    logprobs_of,
    prompt_for,
    serve,
    together,
)
from tests.support.chat import COMPLETIONS, user
from tests.support.client import wait_until

QUESTION = [user("When is high tide?")]


@pytest.fixture(scope="module")
def model(folder):
    return tiny_models.dense(folder)


@pytest.fixture(scope="module")
def server(folder, model):
    with serve(folder, *GENERATING) as server:
        yield server


def test_tokens_and_logprobs_are_those_of_transformers(server, model):
    assert_greedy(ask(server, QUESTION), model, prompt_for(QUESTION))


def test_so_are_the_logprobs_of_a_prompt(server, model):
    assert_prompt_scored(server, model, prompt_for(QUESTION))


def test_a_budget_a_grammar_and_a_processor_each_hold_their_own_request(server, model):
    limited, counted, plain = together(
        partial(ask, server, QUESTION, **limits(4, 3)),
        partial(ask, server, QUESTION, logits_processors=[{"name": "count"}]),
        partial(ask, server, QUESTION),
    )
    prompt = prompt_for(QUESTION)
    assert_limited(limited, model, prompt, 4, 3)
    assert_counted(counted, model, prompt)
    assert_greedy(plain, model, prompt)


@pytest.mark.slow
def test_listed_tokens_and_the_likeliest_share_steps(server, model):
    lists = [[7], list(range(200, 160, -1))]
    *listing, plain = together(
        *(partial(ask, server, QUESTION, logprob_token_ids=each) for each in lists),
        partial(ask, server, QUESTION),
    )
    prompt = prompt_for(QUESTION)
    assert_greedy(plain, model, prompt)
    rows = logprobs_of(model, prompt, plain["token_ids"])[-len(plain["token_ids"]) :]
    for reply, listed in zip(listing, lists, strict=True):
        for token, entry, row in zip(plain["token_ids"], reply["logprobs"]["content"], rows, strict=True):
            expected = {f"token_id:{each}": row[each].item() for each in (token, *listed)}
            top = {each["token"]: each["logprob"] for each in entry["top_logprobs"]}
            assert list(top) == list(expected) and top == pytest.approx(expected, abs=TOLERANCE)


def test_a_processor_that_raises_fails_its_own_request_only(server):
    """`echo` writes the prompt backwards, and raises at a token that it has already written."""
    fields = {"prompt": "tedit", "logits_processors": [{"name": "echo"}]}
    short, long = together(
        partial(server.post, COMPLETIONS, max_tokens=4, **fields),
        partial(server.http.post, COMPLETIONS, json=fields | {"max_tokens": 5}),
    )
    assert short["choices"][0]["text"] == "tide"
    assert (long.status_code, long.json()["error"]["code"]) == (500, "processor_error")
    wait_until(lambda: server.metric("prefrontal_processor_seconds_total") > 0)
