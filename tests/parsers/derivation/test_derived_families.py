"""A derived family reads as a declared one does. Its budgets and grammars are tested beside theirs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parsers import Parser, Vocabulary
from tests.parsers import generated
from tests.parsers.harness import TOKENIZERS, TOOLS, Run, examples, read
from tests.parsers.test_properties import written
from tests.support.invented import FORMATS, derived

TEXT = TOKENIZERS["text"]


# Tags with no prefix can't tell a string's text from markup.
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "elements"])
@examples(8)
@given(generated.prose, generated.calls(), st.integers(0, 999))
def test_what_it_writes_parses_back(name, reasoning, calls, seed):
    family = derived(name)
    tokens = TEXT.encode(written(family, reasoning, "", calls), seed)
    run = Run(family, tokens, TEXT, tools=generated.tools_for(calls))
    assert (run.reasoning, run.content, run.calls) == (reasoning, "", calls)


# A JSON string between tags is held until it is whole.
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "JSON values in tags"])
def test_arguments_stream(name):
    output = written(derived(name), "Hm.", "", [("put", {"text": "high tide at noon"})])
    run = Run(derived(name), TEXT.encode(output.partition(" noon")[0]), TEXT, truncated=True)
    (call,) = run.streamed.calls
    assert (run.streamed.reasoning, call.name) == ("Hm.", "put")
    assert call.arguments.endswith('"high tide at')


def test_bare_values_take_the_schemas_type():
    call = '<use tool="%s">\n<arg key="%s">4</arg>\n</use>'
    run = read(derived("tagged"), call % ("dim", "level") + call % ("put", "text"))
    assert run.calls == [("dim", {"level": 4}), ("put", {"text": "4"})]


def test_markup_that_is_only_quoted_stays_text():
    text = 'Write <use tool=...> and then <arg key="x">.'
    assert read(derived("tagged"), text).content == text


def test_a_marker_may_be_a_special_token_of_any_shape():
    vocabulary = Vocabulary(
        [*(bytes([byte]) for byte in range(256)), b"<use"], {"<use": 256}, frozenset({256})
    )
    parsed = Parser(derived("tagged"), vocabulary, tools=TOOLS).parse([256, *b' tool="ping">\n</use>'])
    assert [call.name for call in parsed.calls] == ["ping"]
