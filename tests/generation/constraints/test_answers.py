import itertools
import random
import re

import pytest

from app.errors import Refusal
from app.generation.constraints import Format
from parsers import Start
from tests.generation.constraints.models import Constrained, schema_format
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


def random_pattern(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(["a", "b", "[ab]", "[^a]", ".", ""])
    parts = [random_pattern(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return f"({rng.choice(['', '|']).join(parts)}){rng.choice(['', '', '?', '*', '+', '{2}', '{1,3}'])}"


def test_a_regex_matches_exactly_what_it_does_in_python():
    rng = random.Random(0)
    texts = ["".join(text) for length in range(4) for text in itertools.product("abc", repeat=length)]
    for pattern in (random_pattern(rng, 2) for _ in range(150 * SCALE)):
        constrained = Constrained(format=Format("regex", pattern))
        assert [*filter(constrained.accepts, texts)] == [t for t in texts if re.fullmatch(pattern, t)], (
            pattern
        )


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
        (schema_format({"items": {"not": {"type": "null"}}}), "'not' at #/items"),
        (schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema_format({"oneOf": [{"type": "number"}, {"type": "integer"}]}), "may overlap"),
        (schema_format({"type": "number", "multipleOf": 0.3}), "multipleOf"),
        (schema_format({"type": "array", "minItems": 10**9}), "repetitions"),
        (schema_format({"enum": [f"value {n}" for n in range(200_000)]}), "too large"),
        (
            schema_format({"allOf": [{"anyOf": [{"title": "a"}, {"title": "b"}]} for _ in range(40)]}),
            "alternatives",
        ),
        (schema_format(nested(5000)), "too deeply"),
        (string(minLength=10**9), "repetitions"),
        (string(pattern="("), "not valid"),
        (string(pattern="(?=a)b"), "lookahead"),
        (string(pattern="^(ab)+$", maxLength=9), "maxLength"),
        (Format("regex", r"(a)\1"), "backreference"),
        (Format("regex", "a{99999999999999999999}"), "not valid"),
        (Format("regex", "((a{1000}){1000}){1000}"), "too large"),
        (Format("regex", "(.x){900}"), "too large"),
        (Format("regex", "a\0"), "no text"),
        (Format("regex", 7), "not a string"),
        (Format("choice", []), "one or more strings"),
        (Format("grammar", "root ::= missing"), "missing"),
        (Format("grammar", f'root ::= "a" Regex("{"(" * 5000}a{")" * 5000}")'), "too deeply"),
        (Format("grammar", ""), "start"),
        (Format("grammar", 'root ::= "a"{2000000000}'), "repetitions"),
        (Format("structural_tag", {"format": {"type": "other"}}), "other"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.kind,
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(format, cause):
    with pytest.raises(Refusal, match=cause) as refusal:
        Constrained(format=format)
    assert (refusal.value.status, refusal.value.param) == (400, "response_format")
