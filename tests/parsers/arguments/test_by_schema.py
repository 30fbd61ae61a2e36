"""Keyword arguments that only the schema can settle."""

import pytest

from tests.parsers.harness import TOKENIZERS, Run, read

TYPES = {"text": "string", "n": "integer", "on": "boolean", "at": "array", "either": ["string", "integer"]}
TOOLS = {"put": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}}


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("""n="4", on="True", at="['a', 2]" """, {"n": 4, "on": True, "at": ["a", 2]}),
        ('n="four", either="4", other="4"', {"n": "four", "either": "4", "other": "4"}),
        ("text=12, either=12", {"text": "12", "either": 12}),
        ("text=None", {"text": None}),
        ("text=Brest, France (29), n=2", {"text": "Brest, France (29)", "n": 2}),
        ("text=f(a, n=1) == b[0]", {"text": "f(a, n=1) == b[0]"}),
        ('text=Brest", n=2', {"text": "Brest", "n": 2}),
        ('text="a"n=-2on=trueat=[1]either="b"', {"text": "a", "n": -2, "on": True, "at": [1], "either": "b"}),
        ('text="say "x=1" twice"', {"text": 'say "x=1" twice'}),
        ('text="n=1, on=True"', {"text": "n=1, on=True"}),
        ('at=[{"n": "4"}]', {"at": [{"n": "4"}]}),
    ],
)
def test_arguments(written, arguments):
    run = read("pythonic", f"[put({written})]", tools=TOOLS)
    assert (run.content, run.calls) == ("", [("put", arguments)])


def test_a_held_value_is_released_when_the_output_is_cut():
    tokenizer = TOKENIZERS["text"]
    run = Run("pythonic", tokenizer.encode('[put(n="41'), tokenizer, tools=TOOLS, truncated=True)
    assert run.result.calls[0].arguments == '{"n":"41'
