import random
import re

from app.prompt.tokens.escaping import any_of
from tests.prompt.samples import noise


def test_it_finds_what_a_plain_list_of_alternatives_finds():
    rng = random.Random(0)
    for _ in range(200):
        words = [rng.choice("<[") + noise(rng, "<a|.", 4) for _ in range(rng.randint(1, 8))]
        longest_first = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
        text = noise(rng, [*words, *"<[a|. "], 30)
        assert re.findall(any_of(words), text) == re.findall(longest_first, text)


def test_no_words_match_nothing():
    assert not re.search(any_of([]), "text")
