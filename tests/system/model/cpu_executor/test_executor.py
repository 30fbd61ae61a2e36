import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.cpu_engine import PREFILL_CHUNK, generate, in_engine
from tests.support.templates import SMOLLM2

# Their own engine takes a minute to start. `tests/system/model/smollm2` checks the executor through a server.
pytestmark = pytest.mark.slow

STORY = "The lighthouse keeper climbed the stairs, lit the lamp and wrote the weather in his book. "


@pytest.fixture(scope="module")
def encode():
    return AutoTokenizer.from_pretrained(SMOLLM2).encode


@pytest.fixture(scope="module")
def reference():
    """transformers' logprobs after each prefix of the ids."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return torch.no_grad()(lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1))


def run(*requests):
    return in_engine(generate, requests)


def assert_scores(rows, tokens, expected, top):
    for row, token, truth in zip(rows, tokens, expected, strict=True):
        assert set(row) == {token, *truth.topk(top).indices.tolist()}
        assert row[token][1] == (truth >= truth[token]).sum()
        assert {t: value for t, (value, _) in row.items()} == pytest.approx(
            {t: truth[t].item() for t in row}, abs=1e-3
        )


def assert_greedy(reference, prompt, result, top):
    expected = reference(prompt + result["ids"])[len(prompt) - 1 : -1]
    assert result["ids"] == expected.argmax(-1).tolist()
    assert_scores(result["logprobs"], result["ids"], expected, top)


def test_a_mixed_batch_agrees_with_transformers(encode, reference):
    prompts = [encode("The capital of France is"), encode(STORY * 4), encode("Hello")]
    assert len(prompts[1]) > 2 * PREFILL_CHUNK
    options = [{"max_tokens": 8, "logprobs": top, "prompt_logprobs": top} for top in (3, 1, 0)]
    for prompt, asked, result in zip(prompts, options, run(*zip(prompts, options, strict=True)), strict=True):
        assert_greedy(reference, prompt, result, asked["logprobs"])
        assert result["prompt_logprobs"][0] is None
        assert_scores(result["prompt_logprobs"][1:], prompt[1:], reference(prompt)[:-1], asked["logprobs"])


def test_a_prefix_cache_hit_changes_nothing(encode, reference):
    first, second = encode(f"Log: {STORY * 2}Then"), encode(f"Log: {STORY * 2}At dawn")
    run((first, {"max_tokens": 1}))
    [result] = run((second, {"max_tokens": 4, "logprobs": 2}))
    assert result["cached"] >= 32
    assert_greedy(reference, second, result, 2)


def test_preemption_changes_nothing(encode, reference):
    prompts = [encode(f"Day {day}. {STORY * 2}") for day in range(5)]
    options = {"max_tokens": 24, "ignore_eos": True, "logprobs": 1, "prompt_logprobs": 0}
    results = run(*[(prompt, options) for prompt in prompts])
    assert any(result["preemptions"] for result in results)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(reference, prompt, result, 1)
        assert_scores(result["prompt_logprobs"][1:], prompt[1:], reference(prompt)[:-1], 0)


def test_a_seed_gives_the_same_tokens_in_any_batch(encode):
    def seeded(seed):
        return encode("Once upon a time"), {"temperature": 1.5, "seed": seed, "max_tokens": 6}

    [alone] = run(seeded(-(2**63)))
    other, batched = run(seeded(2**63 - 1), seeded(-(2**63)))
    assert alone["ids"] == batched["ids"] != other["ids"]


def test_each_request_of_a_batch_gets_its_own_parameters(encode):
    prompt, eos, hot = encode("The capital of France is"), 2, {"temperature": 2, "seed": 1}
    cases = [
        {},
        {**hot, "top_k": 1},
        {**hot, "top_p": 1e-6},
        {**hot, "min_p": 1.0},
        {"allowed_token_ids": [500, 600]},
        {"logit_bias": {eos: 100}, "min_tokens": 3},
        {"logit_bias": {700: 100}},
        {"bad_words": ["Paris"]},
    ]
    greedy, *filtered, allowed, delayed, biased, censored = run(
        *[(prompt, {"max_tokens": 5, **case}) for case in cases]
    )
    assert [result["ids"] for result in filtered] == [greedy["ids"]] * 3
    assert set(allowed["ids"]) <= {500, 600}
    assert delayed["ids"] == [*greedy["ids"][:3], eos]
    assert biased["ids"] == [700] * 5
    assert "Paris" in greedy["text"] and "Paris" not in censored["text"]


def test_a_grammar_binds_its_own_request_and_outranks_min_tokens(encode):
    options = {"regex": r"[0-9]{2}-[xy]", "min_tokens": 10, "max_tokens": 12, "temperature": 1, "seed": 0}
    free, bound = run((encode("The capital of France is"), {"max_tokens": 6}), (encode(STORY * 2), options))
    assert "Paris" in free["text"]
    assert re.fullmatch(options["regex"], bound["text"]) and bound["finish_reason"] == "stop"
