"""What must hold for the prompts of every real template."""

import random

import pytest

from tests.prompt.properties import broken_prefixes, lost_texts
from tests.prompt.samples import ALL_TEMPLATES, BARE_TOOL, RICH, TIDE, lost_words


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_every_text_reaches_the_prompt_and_results_stay_with_their_calls(builder_for, name):
    builder = builder_for(name)
    assert lost_words(builder, RICH, [TIDE, BARE_TOOL]) == []
    rng = random.Random(name)
    for _ in range(8):
        assert lost_texts(builder, rng) == []


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_each_prompt_of_a_session_extends_the_last(builder_for, name):
    builder = builder_for(name)
    rng = random.Random(name)
    for _ in range(3):
        assert broken_prefixes(builder, builder._writers[0].renderer, rng) == []
