"""`fastokens` gives the ids that `tokenizers` gives."""

import random

import pytest

from tests.prompt.conftest import kept_tokenizer
from tests.prompt.samples import FRAGMENTS, noise
from tests.support.loaded import load
from tests.support.templates import SMOLLM2, SMOLLM3


@pytest.mark.parametrize("model", [SMOLLM2, SMOLLM3])
def test_ids_are_those_of_tokenizers(model):
    tokenizer, vocabulary = load(model)
    fastokens = kept_tokenizer(tokenizer, vocabulary).backend.fastokens
    rng = random.Random(0)
    for _ in range(300):
        text = noise(rng, [*FRAGMENTS, "<|im_end|>"])
        expected = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        assert fastokens.encode(text) == expected, ascii(text)
