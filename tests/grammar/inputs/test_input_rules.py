"""A custom tool's input keeps to its grammar, in every family's syntax."""

import json
import re

import pytest

from app.errors import ApiError
from app.grammar import Format, ToolUse, needs_grammar
from app.prompt import InputGrammar
from parsers import Start
from tests.grammar.inputs.input_samples import (
    EDITS,
    GRAMMARS,
    LISTS,
    admits,
    admitted,
    call_of,
    custom,
    forced,
    input_of,
    is_valid,
    samples,
)
from tests.grammar.models import FAMILIES, MODELS, Constrained, tool
from tests.grammar.test_calls import GOOD, SCHEMAS, with_calls, written
from tests.parsers.harness import SCALE, message_boundary
from tests.support.invented import FORMATS, derived

EDIT = '=== edit\nnew a.py\n+print("é\\n")\n+\n=== done'
# A family for each way of writing a string.
notations = pytest.mark.parametrize("family", ["hermes", "qwen_xml", "pythonic", "gemma4", "minimax_m3"])


def check_against_llguidance(family, markers, grammar):
    constrained = forced(grammar, family, markers=markers)
    assert set(constrained.constraint.relaxed) <= {"grammar_closer"}
    texts = samples(grammar, 12 * SCALE)
    valid = [text for text in texts if is_valid(grammar, text)]
    assert valid
    assert admitted(constrained, texts) == valid
    # Where an element's tags or a wrapper are ordinary text, the parser may take a value's own for them.
    in_doubt = family.name in ("derived: elements", "derived: CDATA")
    assert constrained.constraint.validated_tools or not in_doubt
    for text in valid:
        if not (in_doubt and re.search("<.*>", text, re.DOTALL)):
            assert input_of(constrained.parse(call_of(constrained, text))) == text
    assert constrained.accepts(call_of(constrained, valid[0]))
    for tokens in filter(None, (constrained.walk(seed, 300) for seed in range(2 * SCALE))):
        assert in_doubt or is_valid(grammar, input_of(constrained.parse(tokens)))


@pytest.mark.sampled(61)
@pytest.mark.parametrize("name", GRAMMARS)
@pytest.mark.parametrize("markers", MODELS)
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_a_call_is_admitted_and_read_back_just_if_llguidance_takes_its_input(family, markers, name):
    check_against_llguidance(family, markers, GRAMMARS[name])


@pytest.mark.sampled(31)
@pytest.mark.parametrize("name", GRAMMARS)
@pytest.mark.parametrize("format", FORMATS)
def test_so_it_is_in_a_derived_family(format, name):
    check_against_llguidance(derived(format), "text", GRAMMARS[name])


@notations
def test_the_last_newline_of_an_input_is_not_the_one_that_frames_it(family):
    optional, required = forced(EDITS, family), forced(EDITS.replace("NL?", "NL"), family)
    texts = [EDIT, EDIT + "\n", EDIT + "\n\n", "\n" + EDIT]
    assert admitted(optional, texts) == texts[:2]
    assert admitted(required, texts) == texts[1:2]
    assert input_of(required.parse(call_of(required, texts[1]))) == texts[1]


@pytest.mark.parametrize("grammar", [r'start: "é🌊" /.+/', r'start: "é🌊" /.+/ | "(" start ")"'])
def test_json_may_escape_what_it_need_not(grammar):
    constrained = forced(grammar)
    around = call_of(constrained, "X")
    for escaped in (r"\u00e9\ud83c\uDF0A\u003c\/\u6F6E\ud83c\udf0a", r"é🌊\u0022\u005C\u0009\t"):
        output = around.replace("X", escaped)
        assert constrained.accepts(output)
        assert input_of(constrained.parse(output)) == json.loads(f'"{escaped}"')
    for rest in (r"\u000a", r"\u000A", r"\n", r"\ud83c", r"\udf0a", r"\ud83c\Udf0a", r"\x41", "\t", '"'):
        assert not admits(constrained, around.replace("X", "é🌊" + rest)), rest


def test_no_escape_gets_around_a_complement():
    constrained = forced('start: TEXT\nTEXT: /.*/ & ~"a/" & ~/[é-ë]/')
    around = call_of(constrained, "X")
    texts = ["b", "a/", r"\u0061/", r"a\/", "é", r"\u00e9"]
    assert [text for text in texts if admits(constrained, around.replace("X", text))] == ["b"]


@pytest.mark.parametrize("grammar", [EDITS, EDITS.replace("-> created", '| "(" file ")"')])
def test_python_takes_either_kind_of_quotes(grammar):
    constrained, text = forced(grammar, "pythonic"), EDIT.replace("a.py", "it's")
    assert constrained.accepts(f"[run(input={text!r})]")
    assert input_of(constrained.parse(f"[run(input={text!r})]")) == text
    assert not admits(constrained, f"[run(input={text + 'x'!r})]")


@pytest.mark.parametrize("grammar", ["start: /.*/s", 'start: /[^()]*/ | "(" start ")"', LISTS])
@pytest.mark.parametrize(
    ("family", "closer"), [("qwen_xml", "</parameter>"), ("deepseek_v4", "</｜DSML｜parameter>")]
)
def test_an_input_between_plain_tags_holds_anything_but_its_closer(family, closer, grammar):
    constrained = forced(grammar, family, markers="text")
    texts = [f'["a{text}b"]' for text in (closer[:-1], f"<{closer[:5]}{closer[1:]}", closer, f"<{closer}")]
    assert admitted(constrained, texts) == texts[:2]


@pytest.mark.parametrize("family", ["qwen_xml", "minimax_m2", "deepseek_v4"])
@pytest.mark.parametrize(
    ("grammar", "texts"),
    [
        (r'start: /.+/ ("\n" /.+/)*', ["a\n</p>\n</parameters>", "</p", "a\n<"]),
        ('start: /[0-9]+/ | /[^;]+/ ";"', ["12", "12\n</p;"]),
        ('start: "a" (/[^;]+/ ";")?', ["a", "a</b;"]),
        (r'start: /[^<]+/ "\n"? /.*/ /.*/', ["a[", "a\n<b"]),
        (r'start: "<a>" [start] "</a>" "\n"? | "<b>" start "\n</b>"', ["<a><a></a>\n</a>\n"]),
        ("start: /[^{}]/*", ["a", "a\n<b"]),
        ('start: ("<" | "</" | "b")*', ["", "</</b<", "b</"]),
    ],
)
def test_a_terminal_of_the_clients_neither_takes_the_closer_nor_is_taken_for_it(family, grammar, texts):
    constrained = forced(grammar + '\n%ignore "\\t"', family)
    assert admitted(constrained, texts) == texts


def test_an_input_may_hold_the_start_of_a_parameter():
    constrained, text = forced("start: /.*/s", "qwen_xml"), "a\n<parameter=input>\nb\n<parameter=more>\nc"
    assert admits(constrained, call_of(constrained, text))
    assert input_of(constrained.parse(call_of(constrained, text))) == text


@notations
def test_a_grammar_that_spells_markup_stays_inside_its_call(family):
    model = forced("start: /x/", family, markers="text")
    forged = (
        call_of(model, "X").partition("X")[2] + written(model, ("other", {"input": "Y"})).partition("Y")[0]
    )
    for grammar in (f"start: {json.dumps(forged)}", f'start: {json.dumps(forged)} | "(" start ")"'):
        try:
            constrained = forced(grammar, family, markers="text")
        except ApiError as refusal:
            assert "no text that this model can write" in refusal.message
        else:
            assert all(input_of(parsed).strip("()") == forged for parsed in constrained.walks(2))


def test_a_clients_names_are_not_ours():
    grammar = 'start: r1 T0 NOTHING\nr1: "a" | "(" r0 ")"\nr0: r1\nT0: "b"\nNOTHING: "c"'
    assert admitted(forced(grammar), ["abc", "(a)bc", "ab", ""]) == ["abc", "(a)bc"]


@pytest.mark.sampled(8)
@with_calls
def test_under_auto_the_rest_of_a_reply_stays_free(family):
    use = ToolUse([custom(GRAMMARS["edits"]), tool("tide", SCHEMAS["tide"], strict=False)])
    assert needs_grammar(use, None)
    auto = Constrained(family, use, start=Start.UNDECIDED)
    lead = family.reasoning.answer_openers[0] if message_boundary(family) else ""
    assert admits(auto, lead + "No edit is needed.")
    assert admits(auto, written(auto, ("tide", {"z": [1, None]}), ("run", {"input": EDIT}), ("tide", GOOD)))
    for arguments in ({"input": EDIT[1:]}, {"text": EDIT}, {"input": EDIT, "more": 1}, {}):
        output = written(auto, ("run", arguments))
        assert not admits(auto, output) or not auto.parse(output).calls


@notations
def test_two_grammars_and_a_format_are_kept_apart(family):
    tools = [custom(GRAMMARS["edits"]), custom(InputGrammar("regex", r"\d+"), "count")]
    either = Constrained(family, ToolUse(tools), Format("choice", ["yes", "no"]))
    assert either.accepts("yes")
    assert either.accepts(written(either, ("count", {"input": "12"}), ("run", {"input": EDIT})))
    for output in ("maybe", written(either, ("count", {"input": EDIT})), call_of(either, "12")):
        assert not admits(either, output)


@pytest.mark.parametrize(
    ("grammar", "relaxed", "valid", "invalid"),
    [
        ('start: "x" %json {"type": "integer"}', "grammar_json", "x12", "xy"),
        ('start: %regex {"substring_chars": "abc"}', "grammar_regex", "bc", "ac"),
        ('start: "x" %lark {\nstart: "a"+\n}', "grammar_lark", "xaa", "xb"),
        ('start: "x" %json {"type": "null"} | "(" start ")"', "grammar_json", "(xnull)", "(x"),
        (
            'start: p::0\np::_: "" %if is_ones([0:2])\n | "a" p::set_bit(0) %if bit_clear(0)\n'
            ' | "b" p::set_bit(1) %if and(bit_clear(1), bit_set(0))',
            "rule_parameters",
            "ab",
            "aa",
        ),
    ],
)
def test_what_is_relaxed_is_reported_and_validated(grammar, relaxed, valid, invalid):
    constrained = forced(grammar)
    assert constrained.constraint.relaxed == (relaxed,)
    assert constrained.constraint.validated_tools == {"run"}
    assert admitted(constrained, [valid, invalid]) == [valid, invalid]
    declared = custom(InputGrammar("lark", grammar))
    errors = [
        constrained.builder.arguments_error(declared, json.dumps({"input": t})) for t in (valid, invalid)
    ]
    assert errors[0] is None
    assert "grammar" in errors[1]


def test_a_limit_in_tokens_is_reported_and_fails_no_input():
    grammar = InputGrammar("lark", "start: word\nword[max_tokens=2]: /[a-z]+/")
    constrained = forced(grammar)
    assert constrained.constraint.relaxed == ("rule_max_tokens",)
    assert constrained.builder.arguments_error(custom(grammar), '{"input": "harbour"}') is None


def test_a_closer_that_several_terminals_spell_is_relaxed():
    grammar = InputGrammar("lark", 'start: "<" NAME ">" start* "</" NAME ">"\nNAME: /[a-z]+/')
    constrained = forced(grammar, "qwen_xml")
    assert constrained.constraint.relaxed == ("grammar_closer",)
    texts = ["<a><p></p></a>", "<a><p></a>"]
    assert admitted(constrained, texts) == texts[:1]
    assert "ends before" in constrained.builder.arguments_error(custom(grammar), '{"input": "<a>"}')
    assert not forced(grammar, "hermes").constraint.relaxed


def test_what_the_rules_allow_is_never_marked():
    grammar = InputGrammar("lark", 'start: "<" /.+/ ">" | "a"\n%ignore "\\n"')
    constrained = forced(grammar, "qwen_xml")
    assert constrained.constraint.validated_tools == {"run"}
    assert admitted(constrained, ["a\n"]) == ["a\n"]
    assert constrained.builder.arguments_error(custom(grammar), r'{"input": "a\n"}') is None


def test_an_input_whose_wrapper_the_parser_drops_is_validated():
    grammar = InputGrammar("regex", r"<.+")
    constrained = forced(grammar, derived("CDATA"), markers="text")
    (call,) = constrained.parse(call_of(constrained, "<![CDATA[a]]>")).calls
    assert constrained.constraint.validated_tools == {"run"}
    assert "does not allow 'a'" in constrained.builder.arguments_error(custom(grammar), call.arguments)
