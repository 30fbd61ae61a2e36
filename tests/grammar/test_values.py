import datetime
import enum
import ipaddress
import json
import pathlib
import random
import uuid
from fractions import Fraction
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from openai.lib._pydantic import to_strict_json_schema

from app.grammar import Format
from tests.grammar.models import Constrained, schema_format
from tests.parsers.harness import SCALE

INTEGER = {"type": "integer"}
# Each schema, values that it must allow, and values that it must not.
CASES = [
    (True, [1, "a", [None, {"b": 1.5e-9}]], []),
    ({"type": ["string", "null"]}, [None, 'a"\\\n潮'], [1]),
    ({"type": "string", "nullable": True, "enum": None}, [None, "a"], [1]),
    ({"type": "string", "minLength": 1}, ["\n", "ab"], [""]),
    ({"type": "string", "minLength": 2, "maxLength": 30}, ["ab", "é" * 30], ["a", "a" * 31]),
    ({"type": "string", "minLength": 20}, ["a" * 20 + '"b'], ["a" * 19]),
    ({"type": "string", "maxLength": 2**31 - 1}, ["", "a\n"], []),
    ({"type": "string", "maxLength": 0}, [""], ["a"]),
    ({"type": "string", "pattern": "^https://"}, ["https://a.b"], ["http://a"]),
    ({"type": "string", "pattern": r"t\w"}, ["a to b"], ["at "]),
    ({"type": "string", "pattern": r'^(?<q>["\\]|[^\sa-y]){1,3}$|^é$'}, ['"\\z', "é"], ["a", " "]),
    ({"type": "string", "pattern": "^[a-z][a-z0-9-]*$", "maxLength": 20}, ["a-1"], ["a" * 21, "1"]),
    ({"type": "string", "format": "date"}, ["2024-02-29", "1999-12-31"], ["2023-02-29", "2024-04-31"]),
    ({"type": "string", "format": "password"}, ["anything"], []),
    ({"enum": ["a", 1, None, {"b": [True]}]}, ["a", 1, None, {"b": [True]}], ["b", {"b": []}]),
    ({"type": "integer", "enum": [1, 5, "a"], "maximum": 3}, [1], [5, "a"]),
    ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, [1, 10**12], [0, 1.5]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [1, 1.0, 0.001], [0, 0.0, 1.01]),
    ({"type": "number", "minimum": 0, "maximum": 2, "multipleOf": 0.5}, [0, 1.5], [0.25, 2.5]),
    ({"type": "number", "minimum": -1.25, "maximum": 0.25}, [0.2, -1.2, 1e-05, -0.0], [0.26, -1.3, 1e20]),
    ({"type": "number", "multipleOf": 0.01, "maximum": 5}, [-1.25, 5], [0.001, 5.01]),
    ({"type": "string", "maxLength": 4}, ['a\n"\\'], ["a\n\n\n\n"]),
    ({"type": "string", "pattern": "^[a-z]+(-[a-z]+)*$", "maxLength": 5}, ["ab-cd"], ["ab-cde", "a-"]),
    (
        {"type": "string", "format": "uri", "maxLength": 2083},
        ["https://example.com", "http://localhost:11434/", "mailto:a@b.com", "file:///a%2fb#c"],
        ["example.com", "https://a b"],
    ),
    ({"type": "string", "format": "email", "maxLength": 254}, ["o'brien@mail.cs.ox.ac.uk"], ["a"]),
    ({"type": "string", "format": "ipv6"}, ["::1", "::ffff:192.168.0.1"], ["1", "::ffff:192.168.0.256"]),
    ({"type": "string", "format": "uuid"}, [str(uuid.UUID(int=0))], ["0"]),
    (
        {"properties": {"a": INTEGER, "x-b": {"minimum": 1}}, "patternProperties": {"^x-": INTEGER}},
        [{"a": 1, "x-b": 1, "x-c": 0}],
        [{"x-b": 1.5}, {"x-b": 0}, {"x-c": ""}],
    ),
    ({"type": "integer", "multipleOf": 7}, [0, -14, 700007], [8]),
    ({"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2}, [[1], [1, 2]], [[], [1, 2, 3]]),
    (
        {"type": "array", "prefixItems": [INTEGER, {"const": "a"}], "items": False},
        [[], [1, "a"]],
        [[1, "a", 1]],
    ),
    (
        {"type": "array", "items": [INTEGER], "additionalItems": {"const": 0}, "minItems": 3},
        [[5, 0, 0]],
        [[5, 0]],
    ),
    (
        {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "minItems": 1},
        [[1, 2], [2, 1], [2]],
        [[1, 1], []],
    ),
    ({"properties": {"a": INTEGER, "b": False, "c": INTEGER}}, [{}, {"c": 1}], [{"b": 1}, {"d": 1}]),
    (
        {"properties": {"name": INTEGER}, "additionalProperties": {"type": "string"}},
        [{"name": 1, "nick": "a", "names": "b"}],
        [{"name": "a"}],
    ),
    ({"type": "object", "additionalProperties": INTEGER, "maxProperties": 1}, [{"a": 1}], [{"a": 1, "b": 2}]),
    (
        {"type": "object", "patternProperties": {"^x": INTEGER}, "minProperties": 1},
        [{"xy": 1}],
        [{}, {"x": ""}],
    ),
    ({"type": "object", "propertyNames": {"enum": ["a"]}}, [{"a": []}], [{"b": 1}]),
    (
        {"allOf": [{"properties": {"a": INTEGER}}, {"properties": {"a": {"minimum": 3}}, "required": ["a"]}]},
        [{"a": 3}],
        [{}, {"a": 2}],
    ),
    (
        {"oneOf": [{"properties": {k: INTEGER}, "required": [k], "type": "object"} for k in "ab"]},
        [{"b": 1}],
        [{}],
    ),
    ({"oneOf": [{"const": "a", "title": "A"}, {"const": "b"}, INTEGER]}, ["b", 1], ["c"]),
    ({"properties": {"next": {"$ref": "#"}}}, [{"next": {"next": {}}}], [{"next": 1}]),
    ({"$ref": "#/definitions/a~1b", "definitions": {"a/b": INTEGER}}, [1], ["a"]),
    ({"$ref": "#n", "$defs": {"x": {"$anchor": "n", "type": "null"}}}, [None], [1]),
    (
        {"properties": {"not": INTEGER, "$ref": INTEGER, 'é"\\': INTEGER}},
        [{"not": 1, "$ref": 2, 'é"\\': 3}],
        [],
    ),
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("schema", "good", "bad"), CASES, ids=[json.dumps(case[0])[:70] for case in CASES])
def test_the_grammar_allows_what_the_schema_does(schema, good, bad):
    constrained = Constrained(format=schema_format(schema))
    assert not constrained.constraint.relaxed
    for value in good:
        for layout in ({}, {"indent": 4}, {"separators": (",", ":")}):
            assert constrained.accepts(json.dumps(value, ensure_ascii=False, **layout)), value
    for value in bad:
        assert not constrained.accepts(json.dumps(value, ensure_ascii=False)), value
    if "nullable" not in json.dumps(schema):
        draft = jsonschema.Draft202012Validator
        if isinstance(schema, dict) and (
            "additionalItems" in schema or schema.get("exclusiveMinimum") is True
        ):
            draft = jsonschema.Draft4Validator
        validator = draft(json.loads(json.dumps(schema).replace("(?<q>", "(")))
        for parsed in constrained.walks(10 * SCALE):
            assert validator.is_valid(json.loads(parsed.content)), parsed.content


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    pups: list["Dog"] = pydantic.Field(max_length=1)


class Everything(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    colour: Colour = pydantic.Field(description="A reference with a sibling.")
    nickname: str | None = pydantic.Field(None, min_length=2, max_length=40)
    share: float = pydantic.Field(gt=0, lt=1)
    day: datetime.date
    moment: datetime.datetime
    clock: datetime.time
    id: uuid.UUID
    random_id: pydantic.UUID4
    v4: ipaddress.IPv4Address
    v6: ipaddress.IPv6Address
    path: pathlib.Path
    pair: tuple[int, bool]
    counts: dict[Colour, int]
    colours: set[Colour]
    extra: dict[str, Any]


@pytest.mark.parametrize("schema", [Everything.model_json_schema(), to_strict_json_schema(Everything)])
def test_pydantic_takes_whatever_its_schema_lets_a_model_write(schema):
    for parsed in Constrained(format=schema_format(json.dumps(schema))).walks(10 * SCALE, longest=4000):
        assert isinstance(Everything.model_validate_json(parsed.content).pet, Cat | Dog)


@pytest.mark.parametrize("seed", range(20 * SCALE))
def test_bounds_on_numbers_are_exact(seed):
    rng = random.Random(seed)
    low, high = sorted(round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 4), rng.randint(0, 3)) for _ in "ab")
    kind = "integer" if seed % 2 and high - low > 2 else "number"
    constrained = Constrained(
        format=schema_format({"type": kind, "minimum": low, "exclusiveMaximum": high + 1})
    )
    low, high = Fraction(str(low)), Fraction(str(high + 1))
    near = [float(end) + step for end in (low, high, 0) for step in (-10, -1, -0.01, 0, 0.001, 0.5, 1, 100)]
    for text in (str(int(value)) if kind == "integer" else f"{value:.3f}" for value in near):
        if not text.startswith("-0.000"):
            assert constrained.accepts(text) == (low <= Fraction(text) < high), text
    for parsed in constrained.walks(5):
        assert low <= Fraction(parsed.content) < high
        assert json.loads(parsed.content) == pytest.approx(Fraction(parsed.content))


def number(**keywords):
    return {"type": "number", **keywords}


# A keyword, a schema with it, a value that fits, one that only the keyword rules out, and another misfit.
RELAXED = [
    ("not", number(**{"not": {"const": 1}}), 2, 1, "a"),
    (
        "if",
        {"properties": {"a": INTEGER}, "if": {"required": ["a"]}, "then": {"required": ["b"]}},
        {"a": 1, "b": 1},
        {"a": 1},
        {"a": ""},
    ),
    (
        "dependencies",
        {"properties": {"a": INTEGER}, "dependencies": {"a": ["b"]}},
        {"a": 1, "b": 1},
        {"a": 1},
        {"a": ""},
    ),
    ("contains", {"items": INTEGER, "contains": {"const": 1}}, [2, 1], [2], ["a"]),
    ("uniqueItems", {"items": INTEGER, "uniqueItems": True}, [2, 1], [1, 1], ["a"]),
    ("oneOf", {"oneOf": [number(), INTEGER]}, 1.5, 1, "a"),
    ("multipleOf", number(multipleOf=0.3, minimum=0), 0.9, 1, -0.3),
    ("pattern", {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"}, "1.5", ".", "a"),
    ("format", {"type": "string", "format": "json-pointer"}, "/a", "a", 1),
    ("maxLength", {"type": "string", "maxLength": 10_001}, "a", "a" * 10_002, 1),
    ("minProperties", {"additionalProperties": INTEGER, "minProperties": 2}, {"a": 1, "b": 1}, {"a": 1}, {}),
    (
        "patternProperties",
        {"patternProperties": {"a": INTEGER, "b": number(minimum=1)}},
        {"ab": 1},
        {"ab": 0},
        {"a": ""},
    ),
    (
        "unevaluatedProperties",
        {"properties": {"a": INTEGER}, "allOf": [{"unevaluatedProperties": False, "anyOf": [{}]}]},
        {},
        {"a": 1},
        {"b": 1},
    ),
]


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "marked", "forbidden"), RELAXED, ids=[case[0] for case in RELAXED]
)
def test_a_keyword_that_cannot_be_enforced_is_relaxed_alone_and_validated(
    keyword, schema, good, marked, forbidden
):
    constrained = Constrained(format=schema_format(schema))
    assert constrained.constraint.relaxed == (keyword,)
    for value in (good, marked):
        assert constrained.accepts(json.dumps(value))
        assert constrained.is_marked(json.dumps(value)) == (value is marked)
    assert not constrained.accepts(json.dumps(forbidden))


def test_compact_json_has_no_whitespace():
    compact = Constrained(format=Format("json_object", compact=True))
    assert compact.accepts('{"a b":[1,{}]}')
    for spaced in ('{"a": 1}', '{"a":[1, 2]}', '{\n"a":1}'):
        assert not compact.accepts(spaced)


def test_json_object_is_any_object():
    constrained = Constrained(format=Format("json_object"))
    assert constrained.accepts('{"a": [1, {"": "\\u00e9\\ud83c\\udf0a\\/"}], "b": -2.5E3}')
    for wrong in ("[]", '{"a": "\t"}', '{"a": 01}', '{"a": 1,}', "{} ", '{"a": "\\ud83c"}'):
        assert not constrained.accepts(wrong)


@pytest.mark.parametrize("before", ["", "{", '{"a"', '{"a":', '{"a": 1', '{"a": 1,', '{"a": [', "{}"])
def test_whitespace_and_digits_come_to_an_end(before):
    constrained = Constrained("hermes", format=Format("json_object"))
    for filler in (" ", "\n", "\t", "\n ", "\r", "7"):
        assert not constrained.accepts(before + filler * 80, whole=False)
