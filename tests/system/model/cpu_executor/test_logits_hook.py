"""The logits hook inside the real engine, on the CPU executor."""

import pytest
from transformers import AutoTokenizer

from app.generation.served_model import ThinkingLimits
from parsers import Start, Vocabulary, get_family
from tests.support.cpu_engine import PREFILL_CHUNK, generate, in_engine, processor_seconds
from tests.support.processors import FAILURE_TOKEN
from tests.support.templates import SMOLLM2


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM2)


def say(*ids):
    return [{"name": "say", "args": {"ids": ids}}]


@pytest.mark.slow
def test_processors_run_and_fail_for_their_own_requests(tokenizer):
    prompt = tokenizer.encode(" red green blue" * 12)
    assert len(prompt) > PREFILL_CHUNK
    cases = [
        {},
        {"processors": [{"name": "no_repeat_ngram", "args": {"size": 2}}]},
        {"processors": say(*range(500, 508)), "temperature": 1, "top_p": 0.9},
        {"processors": say(500, 501), "min_tokens": 8, "ignore_eos": True},
        {"processors": [{"name": "explode"}], "regex": "a+"},
    ]
    free, varied, scripted, failed, bound = in_engine(
        generate, [(prompt, {"max_tokens": 8, **c}) for c in cases]
    )
    pairs = [len(set(zip(r["ids"], r["ids"][1:], strict=False))) for r in (free, varied)]
    assert pairs[0] < pairs[1] == 7
    assert scripted["ids"] == list(range(500, 508))
    assert failed["ids"] == [500, 501, FAILURE_TOKEN] and failed["stop_reason"] == FAILURE_TOKEN
    assert bound["ids"] == [FAILURE_TOKEN]
    assert set(in_engine(processor_seconds)) == {"no_repeat_ngram", "say", "explode"}


@pytest.mark.slow
def test_a_budget_closes_the_reasoning_and_the_model_goes_on(tokenizer):
    encode = tokenizer.encode
    closer = encode("</think>")
    limits = ThinkingLimits(Vocabulary.from_tokenizer(tokenizer), encode)
    limit = limits.limit(get_family("think"), Start.OPEN, has_tools=False, budget=2, answer_at=None)
    options = {"max_tokens": len(closer) + 4, "min_tokens": 6, "allowed_token_ids": [500], "temperature": 1}
    [result] = in_engine(generate, [(encode("<think>"), {**options, "thinking": limit})])
    assert result["ids"] == [500, *encode("\n"), *closer, 500, 500]
