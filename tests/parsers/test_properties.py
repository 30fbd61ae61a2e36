"""The promises that hold for every family, tokenization and truncation."""

import json
import re
from contextlib import suppress
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parsers import Kind, Outcome, Parser
from parsers.families import BUILT_IN
from parsers.machine.state_machine import Machine
from parsers.parser_events import fold
from tests.parsers import generated
from tests.parsers.harness import MARKER_TOKENS, PAD, TOKENIZERS, TOOLS, Run, examples, message_boundary
from tests.support.plain_paths import without

# Families that differ only in their switches read alike.
FORMATS = list({(id(family.calls), repr(family.reasoning)): family for family in BUILT_IN}.values())
every_format = pytest.mark.parametrize("family", FORMATS, ids=lambda family: family.name)
tokenizers = st.sampled_from(list(TOKENIZERS.values()))
seeds = st.integers(0, 999)
# No marker holds it, so each one must reach the client.
WITNESS = "☃"
NOISE = [
    *"{}[]()\"'\\,:=<>/ \n\t\0é🦜",
    *[WITNESS] * 8,
    *("NaN", "1e999", "-", "0x", "None", "true", "r", '"""', "\\u", "\\ud83d", "\\x4", "[" * 120, PAD),
    *(
        '"name"',
        '"arguments"',
        '"put"',
        '"id"',
        '{"name": "put"',
        '"arguments": ',
        '"{\\"a\\": ',
        "put",
        "dim",
    ),
]


def written(family, reasoning, content, calls):
    """A well-formed reply."""
    block = family.reasoning.opener + reasoning + family.reasoning.closer if family.reasoning else ""
    ending = message_boundary(family) if calls else ""
    return block + content + ending + family.write_calls([(*call, None) for call in calls])


@st.composite
def replies(draw, family):
    calls = draw(generated.calls(nulls=family.name != "minimax_m3")) if family.calls else []
    reasoning = draw(generated.prose) if family.reasoning else ""
    content = "" if calls and family.calls.unmarked else draw(st.just("") | generated.prose)
    return reasoning, content, calls


@st.composite
def hostile(draw, family):
    """A reply whose pieces are dropped, repeated and mixed with noise."""
    calls = [("put", {"path": WITNESS, "text": WITNESS * 2}), ("dim", {"level": 3, "x": [{"y": WITNESS}]})]
    reply = written(family, WITNESS, draw(st.sampled_from(["", WITNESS])), calls)
    markers = "|".join(map(re.escape, MARKER_TOKENS))
    pieces = re.findall(rf"(?s){markers}|</?\w+[=>]?|\w+|.", reply)
    insertions = st.lists(st.sampled_from(NOISE) | st.sampled_from(pieces), max_size=4)
    for _ in range(draw(st.integers(1, 6))):
        at = draw(st.integers(0, len(pieces)))
        pieces[at : at + draw(st.sampled_from([0, 0, 1, 2, 5, 99]))] = draw(insertions)
    return "".join(pieces)


def witnesses(run):
    calls = "".join(call.name + call.arguments for call in run.result.calls)
    return (run.reasoning + run.content + calls).count(WITNESS)


@every_format
@examples(12)
@given(st.data(), tokenizers, seeds)
def test_a_reply_parses_back(family, data, tokenizer, seed):
    reasoning, content, calls = data.draw(replies(family))
    ids = tokenizer.encode(written(family, reasoning, content, calls), seed)
    run = Run(family, ids, tokenizer, tools=generated.tools_for(calls))
    assert (run.reasoning, run.content, run.calls) == (reasoning, content, calls)
    assert all(call.outcome is Outcome.WHOLE for call in run.result.calls)


@pytest.mark.sampled(2)
@pytest.mark.sampled(4)
@every_format
@examples(12)
@given(st.data(), tokenizers, seeds)
def test_a_cut_reply_is_the_start_of_the_whole_one(family, data, tokenizer, seed):
    reasoning, content, calls = data.draw(replies(family))
    ids = tokenizer.encode(written(family, reasoning, content, calls), seed)
    tools = generated.tools_for(calls)
    whole = Run(family, ids, tokenizer, tools=tools)
    cut = Run(family, ids[: data.draw(st.integers(0, len(ids)))], tokenizer, tools=tools, truncated=True)
    assert reasoning.startswith(cut.streamed.reasoning)
    assert content.startswith(cut.streamed.content)
    for part, call in zip(cut.streamed.calls, whole.result.calls, strict=False):
        assert part.name == call.name
        assert call.arguments.startswith(part.arguments)
    for part, (_, arguments) in zip(cut.result.calls, calls, strict=False):
        try:
            looks_whole = json.loads(part.arguments)
        except ValueError:
            continue
        assert looks_whole == arguments
    # Whatever text the whole reply shows before the cut, the cut one shows too.
    shown = {at for event in cut.events for at in range(event.start, event.end)}
    text = [event for event in whole.events if event.kind in (Kind.REASONING, Kind.CONTENT)]
    due = {at for event in text for at in range(event.start, min(event.end, len(cut.raw)))}
    assert all(cut.raw[at].isspace() for at in due - shown)


@pytest.mark.sampled(2)
@every_format
def test_no_cut_makes_a_call_look_whole_without_its_last_argument(family):
    arguments = {"a": 1, "path": "x", "max_len": 2}
    calls = [("tide", arguments)] if family.calls else []
    text = written(family, "", "", calls)
    for tokenizer in tokenizers.elements:
        ids = tokenizer.encode(text, 0)
        for length in range(len(ids)):
            cut = Run(family, ids[:length], tokenizer, tools=generated.tools_for(calls), truncated=True)
            for call in cut.result.calls:
                with suppress(ValueError):
                    assert json.loads(call.arguments) == arguments


@pytest.mark.sampled(2)
@pytest.mark.sampled(6)
@every_format
@examples(30)
@given(st.data(), tokenizers, seeds, st.booleans())
def test_hostile_output_loses_nothing_and_gives_strict_json(family, data, tokenizer, seed, truncated):
    text = data.draw(hostile(family))
    # Ending in ordinary text keeps a cut from falling inside a tag, which is markup.
    text += "\n." if truncated else ""
    run = Run(family, tokenizer.encode(text, seed), tokenizer, truncated=truncated)
    assert witnesses(run) == text.count(WITNESS)
    assert WITNESS not in "".join(run.dropped())
    bytewise = Run(family, tokenizer.encode(text), tokenizer, truncated=truncated)
    assert (run.reasoning, run.content, run.calls) == (bytewise.reasoning, bytewise.content, bytewise.calls)


@every_format
@examples(5)
@given(st.data(), tokenizers, seeds)
def test_deltas_join_to_the_unstreamed_result(family, data, tokenizer, seed):
    ids = tokenizer.encode(data.draw(hostile(family)), seed)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(ids)), max_size=6)))
    parser = Parser(family, tokenizer.vocabulary, tools=TOOLS)
    deltas = [
        parser.parse_delta(ids[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)
    ]
    deltas.append(fold(parser.finish(truncated=False)))
    whole = Parser(family, tokenizer.vocabulary, tools=TOOLS).parse(ids)
    assert "".join(delta.reasoning for delta in deltas) == whole.reasoning
    assert "".join(delta.content for delta in deltas) == whole.content
    joined = "".join((call.name or "") + call.arguments for delta in deltas for call in delta.calls)
    assert joined == "".join(call.name + call.arguments for call in whole.calls)


@every_format
@examples(5)
@given(st.lists(st.binary(min_size=1, max_size=4), max_size=12))
def test_any_bytes_are_decoded_as_python_decodes_them(family, pieces):
    tokenizer = TOKENIZERS["added"]
    run = Run(family, [tokenizer.piece(piece) for piece in [b"x", *pieces]], tokenizer)
    assert run.content == run.raw


@pytest.mark.sampled(2)
@pytest.mark.sampled(3)
@every_format
@examples(8)
@given(st.data(), tokenizers, seeds)
def test_shortcuts_change_nothing(family, data, tokenizer, seed):
    text = data.draw(hostile(family) | replies(family).map(lambda reply: written(family, *reply)))
    ids = tokenizer.encode(text, seed)
    fast = Run(family, ids, tokenizer)
    with patch.object(Machine, "shortcuts", lambda _: None):
        plain = Run(family, ids, tokenizer)
    # The machine may cut a token's text into several events, where a shortcut gives one.
    assert (fast.streamed, fast.result, fast.dropped()) == (plain.streamed, plain.result, plain.dropped())
    assert fast.parser.reasoning_tokens == plain.parser.reasoning_tokens


@every_format
@examples(6)
@given(st.text('ab ]})"\\\n,', max_size=30), st.integers(0, 40), tokenizers, seeds)
def test_splits_change_nothing(family, code, cut, tokenizer, seed):
    """Also where the string lacks its closing quote, or the output ends in it."""
    whole = written(family, "", "", [("put", {"text": f"x{code}{WITNESS}"})] if family.calls else [])
    for text in (whole, whole.replace(f'{WITNESS}"', ""), whole[: max(len(whole) - cut, 0)]):
        ids = tokenizer.encode(text, seed)
        for truncated in (False, True):
            fast = Run(family, ids, tokenizer, truncated=truncated)
            with without("splits"):
                plain = Run(family, ids, tokenizer, truncated=truncated)
            assert (fast.streamed, fast.result) == (plain.streamed, plain.result)
