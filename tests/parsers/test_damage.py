"""Any family's valid call, damaged. `python -m benchmarks.damaged_calls` runs every case."""

import random

import pytest

from parsers import BareKeys, CallSyntax, Family, Json, Tagged
from tests.parsers.damage import FORMATS, cases, result
from tests.parsers.harness import SCALE, TOKENIZERS, Run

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


@pytest.mark.sampled(2)
@pytest.mark.parametrize("family", [*FORMATS, *RENAMED], ids=lambda family: family.name)
def test_a_call_that_may_be_run_is_the_one_that_was_meant(family):
    rng = random.Random(family.name)
    results = []
    for case in cases(family, seed=SCALE, each_kind=3 * SCALE):
        tokenizer = TOKENIZERS[rng.choice(("added", "text"))]
        cut_one_way, cut_another = (
            Run(
                family, tokenizer.encode(case.text, rng.randrange(1, 999)), tokenizer, tools=case.tools
            ).result
            for _ in range(2)
        )
        assert cut_one_way == cut_another, case
        results.append(result(family, case, cut_one_way))
        assert results[-1] != "wrong", (case, cut_one_way)
    assert results.count("recovered") >= len(results) / 5
