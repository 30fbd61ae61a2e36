import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.api.openai.free_text import FreeText, free_text


@settings(derandomize=True, deadline=None)
@given(st.text(), st.booleans(), st.integers(1, 9))
def test_any_grouping_gives_the_input_and_any_cut_a_start_of_it(text, escaped, size):
    arguments = json.dumps({"input": text, "more": 'a "b"'}, ensure_ascii=escaped)
    reader, read = FreeText(), ""
    for at in range(0, len(arguments), size):
        read += reader.feed(arguments[at : at + size])
        assert text.startswith(read)
    assert read + reader.finish() == free_text(arguments) == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("{}", ""),
        ('{"patch": "x"}', "x"),
        ('{"why": "tidy", "input": "x"}', "x"),
        ('{"a": "x", "b": "y"}', '{"a": "x", "b": "y"}'),
        ('{"input": [1]}', '{"input": [1]}'),
        ('{"patch": "cu', '{"patch": "cu'),
    ],
)
def test_other_arguments_are_not_lost(arguments, text):
    assert free_text(arguments) == text
