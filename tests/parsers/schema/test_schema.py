"""The reader of a schema's types, against the `jsonschema` validator and on schemas that are broken."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from parsers import Outcome, Tools, get_family
from parsers.families import BUILT_IN
from parsers.schema import ALL_TYPES, Schema, references
from parsers.schema import type_reader as reader
from parsers.schema.type_reader import MAX_SUBSCHEMAS
from parsers.syntax import Elements, Tagged
from tests.grammar import costly
from tests.parsers.harness import read
from tests.support.protocols import xml_call

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
EITHER = {"type": ["string", "integer"]}
SAMPLES = {
    "string": "a",
    "integer": 1,
    "number": 0.5,
    "boolean": True,
    "null": None,
    "object": {},
    "array": [],
}


def with_p(schema, **keywords):
    return {"properties": {"p": schema}, **keywords}


STRINGS = {
    "anchor": with_p({"$ref": "#text"}, **{"$defs": {"t": {"$anchor": "text", **STRING}}}),
    "draft 7 anchor": with_p({"$ref": "#text"}, definitions={"t": {"$id": "#text", **STRING}}),
    "id": with_p(
        {"$ref": "t.json"}, **{"$id": "https://a.test/f", "$defs": {"t": {"$id": "t.json", **STRING}}}
    ),
    "pointer within an id": with_p(
        {"$id": "urn:p", "$ref": "#/$defs/t", "$defs": {"t": STRING}}, **{"$defs": {"t": INTEGER}}
    ),
    "anchor beside broken parts": with_p(
        {"$ref": "#text"},
        **{"$defs": {"a": {"$schema": "http://json-schema.org/draft-07/schema", "properties": 3, "$id": 4}}},
        items=[None, {"$id": "http://["}, {"$anchor": "text", **STRING}],
    ),
    "allOf": with_p({"allOf": [EITHER, STRING]}),
    "beside a reference": with_p({"$ref": "#/$defs/t", **STRING}, **{"$defs": {"t": EITHER}}),
    "beside a union": with_p({"anyOf": [INTEGER, {"minLength": 1}], **STRING}),
    "allOf of objects": {"allOf": [with_p(EITHER), with_p(STRING)]},
    "additionalProperties in allOf": {"allOf": [with_p(EITHER), {"additionalProperties": STRING}]},
    "union of objects": {"anyOf": [with_p(STRING), {"additionalProperties": INTEGER}, {"type": "null"}]},
    "a union with itself": with_p({"anyOf": [{"$ref": "#/properties/p"}, STRING]}),
}
BARE = {
    repr(family.calls): family
    for family in BUILT_IN
    if family.calls and isinstance(family.calls.arguments, Tagged | Elements)
}


@pytest.mark.parametrize("schema", STRINGS.values(), ids=STRINGS)
def test_a_string_stays_a_string_in_every_notation_with_bare_values(schema):
    assert Schema.of(schema).member("p").types == {"string"}
    for family in BARE.values():
        written = family.write_calls([("f", {"p": "12345"}, None)])
        assert read(family, written, ["added"], tools={"f": schema}).calls == [("f", {"p": "12345"})]


@pytest.mark.parametrize(
    ("schema", "types"),
    [
        ({"allOf": [{"type": "number"}, INTEGER]}, {"integer"}),
        ({"allOf": [STRING, INTEGER]}, set()),
        ({"anyOf": [STRING, {}]}, ALL_TYPES),
        ({"anyOf": [STRING, False]}, {"string"}),
        ({"anyOf": [STRING, {"properties": {}}]}, {"string", "object"}),
        ({"type": ["object", "null"], "allOf": [{"properties": {}}]}, {"object", "null"}),
        ({"type": ["string", "integer", "null"], "enum": ["1"]}, {"string", "null"}),
        ({"allOf": [INTEGER], "nullable": True}, {"integer", "null"}),
        ({"$ref": "#", **INTEGER}, {"integer"}),
        ({"$ref": "https://a.test/never-fetched", **INTEGER}, {"integer"}),
    ],
    ids=lambda value: str(value if isinstance(value, dict) else sorted(value)),
)
def test_types(schema, types):
    assert Schema.of(schema).types == types


@pytest.mark.parametrize(
    "schema",
    [{"prefixItems": [STRING], "items": INTEGER}, {"items": [STRING], "additionalItems": INTEGER}],
)
def test_items(schema):
    types = [Schema.of(schema).item(index).types for index in (0, 1, 9)]
    assert types == [{"string"}, {"integer"}, {"integer"}]


def random_schema(rng, definitions, depth=0):
    """A valid schema that constrains nothing but types."""
    schema = {}
    if rng.random() < 0.6:
        schema["type"] = rng.sample(sorted(ALL_TYPES), rng.randint(1, 6))
    for keyword in ("allOf", "anyOf"):
        if depth < 3 and rng.random() < 0.35:
            schema[keyword] = [random_schema(rng, definitions, depth + 1) for _ in range(rng.randint(1, 3))]
    if depth < 3 and rng.random() < 0.35:
        target = random_schema(rng, definitions, depth + 1)
        name = f"d{len(definitions)}"
        definitions[name] = {"$anchor": name, **target}
        schema["$ref"] = rng.choice([f"#{name}", f"#/$defs/{name}"])
    return schema


def test_the_types_are_those_that_a_validator_accepts():
    rng = random.Random(0)
    for _ in range(200):
        definitions = {}
        parts = [with_p(random_schema(rng, definitions)) for _ in range(rng.randint(1, 2))]
        schema = {rng.choice(["allOf", "anyOf"]): parts, "$defs": definitions}
        is_valid = Draft202012Validator(schema).is_valid
        accepted = {name for name, value in SAMPLES.items() if is_valid({"p": value})}
        assert Schema.of(schema).member("p").types == accepted, json.dumps(schema)


def test_no_schema_raises():
    rng = random.Random(0)
    keywords = ["$ref", "$ref", "$id", "$anchor", "$schema", "$defs", "type", "enum", "allOf", "anyOf", "p"]
    keywords += ["properties", "patternProperties", "additionalProperties", "items", "prefixItems"]
    scalars = [None, True, False, 3, "", "#", "#p", "p", "#/p/0", "#/allOf/p", "#/type/0", "//[", "urn:a#/p"]

    def junk(depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice(scalars)
        if rng.random() < 0.25:
            return [junk(depth - 1) for _ in range(2)]
        return {keyword: junk(depth - 1) for keyword in rng.sample(keywords, 4)}

    for _ in range(1000):
        root = Schema.of(junk(3))
        for schema in (root, root.member("p"), root.item(0), root.member("p").item(1)):
            assert schema.types <= ALL_TYPES
            assert not schema.lists("unlisted")


class Counted(dict):
    reads = 0

    def get(self, key, default=None):
        Counted.reads += 1
        return super().get(key, default)


def test_the_work_is_bounded_where_references_multiply():
    """Each level refers to the next twice, so 2**500 paths lead to the last."""
    levels = {
        str(n): Counted(allOf=[{"$ref": f"#/$defs/{n + 1}"}] * 2, properties={"p": {"$ref": "#"}})
        for n in range(500)
    }
    schema = Schema.of({"$defs": levels, "$ref": "#/$defs/0", "type": "object"})
    for _ in range(20):
        Counted.reads = 0
        schema = schema.member("p")
        assert schema.types <= ALL_TYPES
        assert Counted.reads < 100 * MAX_SUBSCHEMAS


@pytest.mark.parametrize("name", ["many-definitions", "long-chain", "nested-ids", "large-enum", "wide-union"])
def test_an_indexed_schema_is_not_searched_or_scanned_again(monkeypatch, name):
    tools = Tools({"f": costly.SCHEMAS[name]()})
    tools.index("f", checkpoint=lambda: None)
    for method in ("_crawl", "_look_up"):
        monkeypatch.delattr(references.References, method)
    summarize = reader.KeywordSummary
    monkeypatch.setattr(
        reader, "KeywordSummary", lambda each: summarize(each) if "enum" not in each else pytest.fail()
    )
    assert read("qwen_xml", xml_call("f", p="v1"), ["added"], tools=tools).calls == [("f", {"p": "v1"})]


def test_parsers_that_share_their_tools_read_a_value_once():
    tools = Tools({"f": with_p(Counted(STRING))})
    read("qwen_xml", xml_call("f", p="1"), ["added"], tools=tools)
    Counted.reads = 0
    assert read("qwen_xml", xml_call("f", p="2"), ["added"], tools=tools).calls == [("f", {"p": "2"})]
    assert Counted.reads == 0


def test_what_is_kept_of_a_schema_is_bounded(monkeypatch):
    monkeypatch.setattr(reader, "_MAX_KEPT_STEPS", 50)
    schema = root = Schema.of({"type": "object", "properties": {"p": {"$ref": "#"}}})
    assert root.member("undeclared") is root.member("another")
    for _ in range(50):
        schema = schema.member("p")
    assert schema.member("p") is not schema.member("p")
    assert schema.member("p").types == {"object"}


def test_an_id_that_would_make_a_long_base_is_ignored():
    def types(outer):
        inner = {"$id": "b/" * 100, "$ref": "#/$defs/t", "$defs": {"t": STRING}}
        return Schema.of(with_p(inner, **{"$id": outer, "$defs": {"t": INTEGER}})).member("p").types

    assert (types("a/"), types("a/" * 100)) == ({"string"}, {"integer"})


def test_a_guess_that_takes_too_much_reading_is_not_confirmed_whatever_was_read_before():
    keys = [f"k{n}" for n in range(12)]
    tools = Tools({"f": costly.wide(keys)})

    def outcome(count, damage):
        written = get_family("hermes").write_calls([("f", dict.fromkeys(keys[:count], "v1"), None)])
        return read("hermes", written.replace("}}", damage), ["added"], tools=tools).outcomes

    assert outcome(12, "}}") == [Outcome.WHOLE]
    assert outcome(2, "}") == [Outcome.REPAIRED]
    for key in keys:
        tools.schema("f").member(key)
    assert outcome(12, "}") == [Outcome.BROKEN]
