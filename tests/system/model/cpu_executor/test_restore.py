"""Sequences that are restored with their earlier output, in vLLM's scheduler and on real weights."""

import pytest
from transformers import AutoTokenizer

from app.engine.engine_request import OUTPUT_KEY
from app.generation.served_model import ThinkingLimits
from parsers import Start, Vocabulary, get_family
from tests.support.cpu_engine import generate, in_engine
from tests.support.templates import SMOLLM2

pytestmark = pytest.mark.slow


def test_a_sequence_goes_on_from_any_token_even_inside_a_forced_closer():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    limits = ThinkingLimits(Vocabulary.from_tokenizer(tokenizer), tokenizer.encode)
    options = {
        "max_tokens": 14,
        "min_tokens": 12,
        "logit_bias": {tokenizer.eos_token_id: 100},
        "temperature": 1,
        "seed": 3,
        "frequency_penalty": 2,
        "thinking": limits.limit(get_family("think"), Start.OPEN, has_tools=False, budget=4, answer_at=None),
    }
    # The first cached block ends in the output, so later cuts hit the cache past the prompt.
    prompt = tokenizer.encode("Why does the tide turn twice a day? <think>")
    assert 4 < len(prompt) < 16
    [unbroken] = in_engine(generate, [(prompt, options)])
    ids = unbroken["ids"]
    assert "</think>" in unbroken["text"] and ids[12:] == [tokenizer.eos_token_id]
    cuts = range(1, len(ids))
    rests = in_engine(generate, [(prompt, options | {"extra_args": {OUTPUT_KEY: ids[:cut]}}) for cut in cuts])
    assert [rest["ids"] for rest in rests] == [ids[cut:] for cut in cuts]
