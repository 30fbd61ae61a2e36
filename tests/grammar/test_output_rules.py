import json

import pytest

from app.grammar import Format, ToolUse
from parsers import Start
from tests.grammar.models import EOS, FAMILIES, MODELS, PAD, Constrained, schema_format, tool
from tests.parsers.harness import SCALE, message_boundary

FORMAT = schema_format({"properties": {"a": {"type": "string"}}, "required": ["a"]})
ANSWER = '{"a": "b"}'
TOOLS = [tool("tide")]

REASONERS = {(f.reasoning.opener, f.reasoning.closer, *f.reasoning.rules): f for f in FAMILIES if f.reasoning}
reasoners = pytest.mark.parametrize("family", REASONERS.values(), ids=lambda family: family.name)
every_tokenizer = pytest.mark.parametrize("markers", MODELS)


@reasoners
@every_tokenizer
def test_reasoning_is_free_and_must_lead_to_the_answer(family, markers):
    opener, closer = family.reasoning.opener, family.reasoning.closer
    thought = 'Say {"a": 1}? No: <b> é.'
    undecided, opened, closed = (
        Constrained(family, None, FORMAT, start, markers)
        for start in (Start.UNDECIDED, Start.OPEN, Start.CLOSED)
    )
    assert undecided.accepts(opener + thought + closer + "\n\n" + ANSWER)
    assert undecided.accepts(ANSWER)
    assert not undecided.accepts("Sure! " + ANSWER)
    assert not undecided.accepts(opener + ANSWER)
    assert not opened.accepts(ANSWER)
    assert not opened.accepts(thought + closer)
    assert closed.accepts(ANSWER)
    assert not closed.accepts(opener, whole=False)


@pytest.mark.sampled(5)
@reasoners
@every_tokenizer
def test_a_budget_can_force_the_closer_after_any_token(family, markers):
    for use, format in ((None, FORMAT), (ToolUse(TOOLS, "required"), None)):
        opened = Constrained(family, use, format, Start.OPEN, markers)
        rest = ANSWER if format else opened.family.write_calls([("tide", {}, None)])
        if use:
            rest = message_boundary(family) + rest
        thought, ending = list("é</th<|".encode()), opened.model.encode(family.reasoning.closer + rest)
        for cut in range(len(thought) + 1):
            assert opened.accepts(thought[:cut] + ending)
            parsed = opened.parse(thought[:cut] + ending)
            assert (parsed.content, len(parsed.calls)) == ((ANSWER, 0) if format else ("", 1))


@pytest.mark.sampled(5)
@reasoners
@every_tokenizer
@pytest.mark.parametrize("start", [Start.OPEN, Start.UNDECIDED], ids=lambda start: start.name)
def test_every_output_has_exactly_the_answer_as_its_content(family, markers, start):
    for parsed in Constrained(family, None, Format("regex", "[a-c]{2}"), start, markers).walks(3 * SCALE):
        assert len(parsed.content) == 2
        assert set(parsed.content) <= set("abc")


@pytest.mark.parametrize(
    ("family", "output"),
    [
        (
            "gpt_oss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>%s",
        ),
        ("gpt_oss", "<|channel|>final<|message|>%s"),
        (
            "kimi_k3",
            "<|open|>think<|sep|>Hm.<|close|>think<|sep|><|open|>response<|sep|>%s"
            "<|close|>response<|sep|><|close|>message<|sep|>",
        ),
        ("granite3", "<think>Hm.</think><response>%s</response>"),
        ("granite3_2", "Here is my thought process:\nHm.\nHere is my response:\n%s"),
        ("minimax_m3", "</mm:think>%s"),
    ],
)
@every_tokenizer
def test_framing_around_the_answer_is_allowed(family, output, markers):
    constrained = Constrained(family, None, FORMAT, Start.UNDECIDED, markers)
    assert constrained.accepts(output % ANSWER)
    assert json.loads(constrained.parse(output % ANSWER).content) == {"a": "b"}
    assert not constrained.accepts(output % "Four.")


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("hermes", 'Hm.<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'),
        (
            "gpt_oss",
            "Hm.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{}",
        ),
        (
            "kimi_k3",
            "Hm.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|><|open|>tools<|sep|>"
            '<|open|>call tool="tide" index="1"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>'
            "<|close|>message<|sep|>",
        ),
        ("gemma4", "Hm.\n<channel|><|tool_call>call:tide{}<tool_call|>"),
    ],
)
def test_calls_follow_reasoning_as_the_models_write_them(family, output, mode):
    constrained = Constrained(family, ToolUse(TOOLS, mode), start=Start.OPEN)
    assert constrained.accepts(output)
    parsed = constrained.parse(output)
    assert (parsed.reasoning, [call.name for call in parsed.calls]) == ("Hm.", ["tide"])


@pytest.mark.parametrize("token", [EOS, PAD, "</think>"])
@pytest.mark.parametrize("keywords", [{}, {"maxLength": 50}, {"pattern": "^.*$"}])
def test_special_tokens_and_markers_are_not_text_in_a_string(token, keywords):
    constrained = Constrained("hermes", None, schema_format({"type": "string"} | keywords), markers="added")
    assert not constrained.accepts(f'"{token}"')
    assert constrained.accepts(list(f'"{token}"'.encode()))


def test_a_closer_spelled_in_ordinary_tokens_does_not_end_the_reasoning():
    opened = Constrained("hermes", None, FORMAT, Start.OPEN, "added")
    spelled = list(f"</think>{ANSWER}".encode())
    assert not opened.accepts(spelled)
    assert opened.accepts(spelled + opened.model.encode(f"</think>{ANSWER}"))


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_after_a_prefill_the_content_is_exactly_the_choice(family):
    choices = ["A", " B", "\nC"]
    constrained = Constrained(family, None, Format("choice", choices), prefill="Grade:")
    assert constrained.sentences([*choices, "\nA", " A", "A\n"]) == choices
    assert {parsed.content for parsed in constrained.walks(12)} <= set(choices)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family.calls], ids=lambda each: each.name
)
def test_after_a_prefill_a_call_may_stand_in_for_the_choice(family):
    constrained = Constrained(family, ToolUse(TOOLS), Format("choice", ["A"]), prefill="Grade:")
    for parsed in constrained.walks(8):
        assert (parsed.content.strip(), bool(parsed.calls)) in (("A", False), ("", True))
