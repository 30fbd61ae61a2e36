import itertools
import json
import random
import re

import pytest

from app.errors import ApiError
from app.grammar import Format
from app.grammar.schema_validation import schema_error
from parsers import Start
from tests.grammar.generated import random_pattern
from tests.grammar.models import Constrained, schema_format
from tests.parsers.harness import SCALE

TAGGED = {"begin": "<tool_call>", "schema": {"type": "integer"}, "end": "</tool_call>"}


@pytest.mark.parametrize(
    ("format", "good", "bad"),
    [
        (Format("regex", r"^\d{3}-(?:é|\w+)\n?$"), "123-é\n", "12-a"),
        (Format("regex", r"[^x]{20,30}\."), '"' * 20 + ".", "a" * 31 + "."),
        (Format("regex", ""), "", "a"),
        (Format("choice", ['say "hi"\n', "潮\\", "r1"]), 'say "hi"\n', "潮"),
        (Format("grammar", 'root ::= r0 " root" [r0]\nr0 ::= "a" | "b" r0'), "bba root0", "bb root0"),
        (Format("grammar", "start: /x\\d?/i"), "X1", "y"),
        (Format("grammar", 'start: WORD ("," WORD)*\nWORD: /[a-z]+/'), "ab,c", "ab,"),
        (
            Format("structural_tag", {"structures": [TAGGED], "triggers": ["<tool_call>"]}),
            "So <tool_call>1</tool_call>",
            "So <tool_call>a</tool_call>",
        ),
        (Format("structural_tag", '{"format": {"type": "const_string", "value": "a"}}'), "a", "b"),
    ],
)
def test_each_kind_of_format_binds_after_the_reasoning(format, good, bad):
    constrained = Constrained("hermes", None, format, Start.OPEN)
    assert constrained.accepts("Hm.</think>" + good)
    assert constrained.parse("Hm.</think>" + good).content == good
    assert not constrained.accepts("Hm.</think>" + bad)


@pytest.mark.parametrize(
    "pattern", [r"(\w+ ?)*!", r"[\^\]\-]\.\{\\", r"(|a)(b|)+c{0}", r"\S\D\W[^\d]", "[à-ÿ🌊]{2}"]
)
def test_what_a_regex_lets_through_matches_it(pattern):
    for parsed in Constrained(format=Format("regex", pattern)).walks(20):
        assert re.fullmatch(pattern, parsed.content, re.ASCII)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^a|b$", ["ax", "xb"], ["xa", "bx"]),
        (r"(^|,)a(,|$)", ["a", "x,a,y"], ["xa", "ax"]),
        (r"^\p{Lu}\P{L}[\p{Nd}x]$", ["É-7"], ["é-7", "ÉÉ7"]),
        (r"^[\w-.]+$", ["a-b.c"], ["a,b", "é"]),
        (r"^\u{1F30A}(?<n>[^])\Z", ["🌊\n"], ["🌊"]),
        (r"^[[a&&b]{,2}{x$", ["[&{x", "{x"], ["c{x"]),
        (r"^a(?i:b)\/\d$", ["aB/1"], ["Ab/1", "ab/١"]),
        (r"^[^\ud800-\udfff]$", ["é"], ["éé"]),
    ],
)
def test_a_pattern_may_be_written_for_python_or_javascript(pattern, good, bad):
    constrained = Constrained(format=string(pattern=pattern))
    assert not constrained.constraint.relaxed
    for text in good + bad:
        written = json.dumps(text, ensure_ascii=False)
        assert constrained.accepts(written) == (text in good), text
        assert (schema_error({"pattern": pattern}, written) is None) == (text in good), text


def test_a_regex_matches_exactly_what_it_does_in_python():
    rng = random.Random(0)
    texts = ["".join(text) for length in range(4) for text in itertools.product("abc", repeat=length)]
    for pattern in (random_pattern(rng, 2) for _ in range(100 * SCALE)):
        constrained = Constrained(format=Format("regex", pattern))
        assert constrained.sentences(texts) == [t for t in texts if re.fullmatch(pattern, t)], pattern


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def string(**keywords):
    return schema_format({"type": "string", **keywords})


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        (schema_format("{"), "not valid JSON"),
        (schema_format([]), "not an object"),
        (schema_format(None), "not an object"),
        (schema_format({"type": "strng"}), "'strng'"),
        (schema_format({"properties": {"a": {"minLength": "3"}}}), "#/properties/a .*minLength"),
        (schema_format({"required": True}), "required"),
        (schema_format({"anyOf": []}), "anyOf"),
        (schema_format({"$ref": "#/$defs/gone"}), "points to nothing"),
        (schema_format({"$ref": "#/type/x", "type": "null"}), "points to nothing"),
        (schema_format({"$ref": "https://schemas.invalid/a.json"}), "is remote"),
        (schema_format({"$ref": "other.json#/a"}), "is remote"),
        (schema_format({"$ref": "#"}), "defined as itself"),
        (schema_format({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}), "no value fits"),
        (schema_format({"type": "integer", "minimum": 2, "maximum": 1}), "no value fits"),
        (schema_format({"enum": []}), "no value fits"),
        (schema_format('{"enum": [NaN]}'), "finite"),
        (schema_format({"not": {"type": "strng"}}), "'strng'"),
        (schema_format({"type": "array", "minItems": 10**9}), "repetitions"),
        (schema_format({"enum": [f"value {n}" for n in range(200_001)]}), "too large"),
        (
            schema_format({"allOf": [{"anyOf": [{"title": "a"}, {"title": "b"}]} for _ in range(40)]}),
            "alternatives",
        ),
        (schema_format(nested(5000)), "too deeply"),
        (string(minLength=10**9), "repetitions"),
        (string(pattern="("), "not valid"),
        (string(pattern="^a$", minLength=2), "no value fits"),
        (Format("regex", r"(a)\1"), "backreference"),
        (Format("regex", "a{99999999999999999999}"), "not valid"),
        (Format("regex", r"[^\s\S]"), "no text"),
        (Format("regex", 7), "not a string"),
        (Format("choice", []), "one or more strings"),
        (Format("grammar", "root ::= missing"), "missing"),
        (Format("grammar", "root ::= root"), "no text"),
        (Format("grammar", 'root ::= "(" root ")"'), "no text"),
        (Format("grammar", "root ::= Token(999999)"), "token that the model lacks"),
        (Format("structural_tag", {"structures": [{}]}), "needs triggers"),
        (Format("structural_tag", "[]"), "not an object"),
        (Format("grammar", ""), "start"),
        (Format("grammar", 'root ::= "a"{2000000000}'), "repetitions"),
        (Format("structural_tag", {"format": {"type": "other"}}), "other"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.kind,
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(format, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        Constrained(format=format)
    assert (refusal.value.status, refusal.value.param) == (400, "response_format")
