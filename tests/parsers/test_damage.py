"""Any family's valid call with one marker damaged. `python -m tests.bench.damaged_calls` runs every case."""

import random

import pytest

from parsers import BareKeys, CallSyntax, Family, Json, Tagged
from tests.parsers.damage import ACCEPTABLE, FORMATS, damaged, outcome, parse
from tests.parsers.harness import SCALE, TOKENIZERS

RENAMED = [
    Family(name=f"renamed {number}", calls=CallSyntax(opener="<act>", closer="</act>", **fields))
    for number, fields in enumerate(
        [
            {"arguments": Tagged("<k>", "</k><v>", "</v>")},
            {"before_name": "run:", "arguments": BareKeys("<q>")},
            {"after_name": "<with>", "arguments": Json()},
        ]
    )
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("family", [*FORMATS, *RENAMED], ids=lambda family: family.name)
def test_a_damaged_call_is_the_call_or_evidently_none(family):
    rng = random.Random(family.name)
    cases = list(damaged(family))
    outcomes = []
    for case in rng.sample(cases, min(len(cases), 20 * SCALE)):
        as_tokens, as_text = (
            parse(family, case.text, TOKENIZERS[markers], rng.randrange(1, 999))
            for markers in ("added", "text")
        )
        assert as_tokens == as_text, case.text
        outcomes.append(outcome(family, case, as_tokens))
        assert outcomes[-1] in ACCEPTABLE, (case.text, as_tokens)
    assert outcomes.count("recovered") >= len(outcomes) / 4
