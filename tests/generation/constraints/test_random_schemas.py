"""Any schema is either refused or kept to."""

import json
import random

import jsonschema

from app.errors import Refusal
from app.generation.constraints import ToolUse
from tests.generation.constraints.models import Constrained, schema_format, tool
from tests.parsers.harness import SCALE

TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
VALUES = [0, 1, 2.5, -3, "", "a", "ab", True, None, [1], {"a": 1}]
JUNK = [*VALUES, 10**400, float("inf"), float("nan"), "#", "#/a/0", "[", "\ud800", "\0", [[]], [None], {}]


def random_schema(rng, depth, junk):
    def sub():
        return (
            random_schema(rng, depth - 1, junk) if depth else rng.choice([{"type": rng.choice(TYPES)}, True])
        )

    makers = {
        "enum": lambda: rng.sample(VALUES, 3),
        "const": lambda: rng.choice(VALUES),
        "properties": lambda: {key: sub() for key in rng.sample("abc", 2)},
        "required": lambda: rng.sample("abc", 1),
        "patternProperties": lambda: {"^a": sub()},
        "pattern": lambda: rng.choice(["^a+$", "b", "^(a|bc)"]),
        "uniqueItems": lambda: True,
        "multipleOf": lambda: rng.choice([2, 0.5]),
        "$ref": lambda: "#/$defs/d",
        **dict.fromkeys(("items", "additionalProperties", "propertyNames"), sub),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), lambda: [sub(), sub()]),
        **{
            end + noun: lambda: rng.randint(0, 3)
            for end in ("min", "max")
            for noun in ("Length", "Items", "imum", "Properties")
        },
    }
    schema = {"type": rng.choice(TYPES)} if rng.random() < 0.7 else {}
    for keyword in rng.sample(sorted(makers), rng.randint(0, 3)):
        schema[keyword] = rng.choice(JUNK) if rng.random() < junk else makers[keyword]()
    return schema


def schemas(count, junk=0.0):
    for rng in map(random.Random, range(count * SCALE)):
        yield random_schema(rng, 2, junk) | {"$defs": {"d": {"type": rng.choice(TYPES)}}}


def test_what_is_written_fits_the_schema():
    kept = 0
    for schema in schemas(200):
        try:
            constrained = Constrained(format=schema_format(schema))
        except Refusal:
            continue
        kept += 1
        for parsed in constrained.walks(3, longest=5000):
            jsonschema.Draft202012Validator(schema).validate(json.loads(parsed.content))
    assert kept > 100


def test_a_malformed_schema_raises_nothing_but_a_refusal():
    outcomes = set()
    for at, schema in enumerate(schemas(200, junk=0.4)):
        family = ("hermes", "qwen_xml", "gemma4", "pythonic", "minimax_m3")[at % 5]
        try:
            Constrained(family, ToolUse([tool("t", {"properties": {"p": schema}, "$defs": schema["$defs"]})]))
            outcomes.add(200)
        except Refusal as refusal:
            outcomes.add(refusal.status)
    assert outcomes == {200, 400}
