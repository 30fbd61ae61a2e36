"""EBNF, Lark and structural tags mean what they do in xgrammar."""

import itertools
import random

import pytest
import xgrammar

from app.errors import ApiError
from app.grammar import Format
from tests.grammar.generated import constant, random_expression, random_format, tag
from tests.grammar.models import MODELS, Constrained
from tests.parsers.harness import SCALE

TEXTS = ["".join(text) for length in range(5) for text in itertools.product("abc", repeat=length)]
COMPILER = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(["#"]), max_threads=1)


def reference(grammar):
    matcher = xgrammar.GrammarMatcher(COMPILER.compile_grammar(grammar), terminate_without_stop_token=True)

    def accepts(text):
        matcher.reset()
        return matcher.accept_string(text) and matcher.is_completed()

    return accepts


def compare(format, grammar):
    expected = list(filter(reference(grammar), TEXTS))
    try:
        constrained = Constrained(format=format)
    except ApiError as refusal:
        assert not expected or "too complex" in refusal.message, format.value
        return False
    assert constrained.sentences(TEXTS) == expected, format.value
    return True


def test_ebnf():
    rng = random.Random(0)
    served = 0
    for _ in range(40 * SCALE):
        text = f'root ::= {random_expression(rng, 2)}\nx ::= "c" | {random_expression(rng, 1)}'
        served += compare(Format("grammar", text), xgrammar.Grammar.from_ebnf(text))
    assert served > 30 * SCALE


def test_structural_tags():
    rng = random.Random(0)
    for at in range(40 * SCALE):
        format = random_format(rng, 2)
        if at % 2:  # A token makes the grammar irregular.
            format = {
                "type": "sequence",
                "elements": [format, {"type": "optional", "content": {"type": "token", "token": 0}}],
            }
        whole = {"type": "structural_tag", "format": format}
        assert compare(Format("structural_tag", whole), xgrammar.Grammar.from_structural_tag(whole))


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ('start: /[a-z]+/ "s" | "(" start ")"', "(tides)", "(tide)"),
        ('start: "a" INT\n%import common (INT, WS)\n%ignore WS', "a 12", "a 1 2"),
        ('start: head "b"\nhead[lazy]: /.*/ "a"', "xab", "xaab"),
        ('start: "<" %json {"type": "array"} ">"', "<[[1], {}]>", "<{}>"),
        ('start: %regex {"substring_chunks": ["ab", "é", "d"]}', "éd", "abd"),
        ('start: word "!" | "(" start ")"\nword[max_chars=3]: /[^(]*/', "(a!c!)", "abcd!"),
        ('start: "a ::= b"', "a ::= b", "a"),
        ("\n" * 100_000 + 'start: "a"', "a", "b"),
        ("root ::= (([a-z ]*){1,100}){1,100}", "high tide", "1"),
        ('root ::= "(" root ")" | Token(97) ExcludeToken(98)', "(ac)", "(ab)"),
    ],
    ids=range(10),
)
def test_features_of_the_dialects(text, good, bad):
    constrained = Constrained(format=Format("grammar", text))
    assert constrained.accepts(good)
    assert not constrained.accepts(bad)


def test_a_tag_spells_a_special_token_as_text_and_its_schemas_are_ours():
    schema = {"type": "array", "items": {"type": "string", "maxLength": 3}, "uniqueItems": True}
    structure = {"begin": "<tool_call>", "schema": schema, "end": "</tool_call>"}
    tagged = Constrained(
        "hermes", format=Format("structural_tag", {"structures": [structure], "triggers": ["<tool"]})
    )
    text = 'So <tool_call>["a\\nb"]</tool_call> then.'
    assert MODELS["special"].added["<tool_call>"] in tagged.model.encode(text)
    assert tagged.accepts(text)
    assert tagged.accepts(list(text.encode()))
    assert not tagged.accepts(text.replace("b", "bc"))
    assert tagged.constraint.relaxed == ("uniqueItems",)
    assert not tagged.is_marked(text + text)
    for wrong in (text.replace('b"', 'b", "a\\nb"') + text, text + '<tool_call>["", ""]</tool_call>'):
        assert tagged.accepts(wrong)
        assert tagged.is_marked(wrong)


def test_tokens_can_trigger_a_tag():
    opener = MODELS["special"].added["<tool_call>"]
    call = tag({"type": "token", "token": opener}, constant("x"), "!")
    format = {"type": "token_triggered_tags", "trigger_tokens": [opener], "tags": [call]}
    tagged = Constrained("hermes", format=Format("structural_tag", {"format": format}))
    assert tagged.accepts("So <tool_call>x! then.")
    assert not tagged.accepts("So <tool_call>y!")
