"""Searches for a valid value that a grammar forbids, in every notation.

The value comes first, and then a schema that it fits, drawn as tightly around it as the keywords allow.
"""

import json
import random
import re

import jsonschema
import pytest

from app.grammar import ToolUse
from parsers import Elements, Keywords, Start
from tests.grammar.models import FAMILIES, MODELS, Constrained, schema_format, tool
from tests.parsers.harness import SCALE

PIECES = [
    "a",
    "Zb",
    "7",
    " ",
    "\n",
    "\t",
    '"',
    "'",
    "\\",
    "/",
    "<b>",
    "</",
    "{",
    "]",
    ",",
    "é",
    "潮",
    "🌊",
    "null",
]
KEYS = ["a", "ab", "port_of_call", "x-tag", "é", "2", "a.b"]
FORMATTED = {
    "date": ["2024-02-29", "0001-12-31"],
    "time": ["23:59:59.123456+05:30", "00:00:00Z"],
    "date-time": ["2000-02-29T12:00:00Z"],
    "duration": ["P1Y2M3DT4H", "PT36H", "P2W"],
    "email": ["o'brien+tide@mail.cs.ox.ac.uk"],
    "hostname": ["xn--bcher-kva.de", "localhost"],
    "ipv4": ["192.168.0.255"],
    "ipv6": ["::1", "2001:db8::8a2e:370:7334", "::ffff:192.168.0.1"],
    "uri": ["https://example.com", "postgresql://u:p@db:15432/x?a=%2f#b", "urn:isbn:1"],
    "uuid": ["00000000-0000-0000-0000-000000000000"],
}


def string(rng):
    if rng.random() < 0.25:
        name = rng.choice(sorted(FORMATTED))
        value = rng.choice(FORMATTED[name])
        return value, {"type": "string", "format": name, "maxLength": len(value) + rng.choice([0, 2000])}
    value = "".join(rng.choices(PIECES, k=rng.randint(0, 5)))
    patterns = [f"^{re.escape(value[:2])}", f"{re.escape(value[-2:])}$", re.escape(value[1:3]), "^[^#]*$"]
    keywords = {"minLength": len(value), "maxLength": len(value), "pattern": rng.choice(patterns)}
    return value, {"type": "string", **some(rng, keywords)}


def number(rng):
    value = round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 6), rng.choice([None, None, 1, 2, 9]))
    below, above = (round(value + sign * rng.choice([0.001, 0.05, 1, 1000]), 9) for sign in (-1, 1))
    keywords = {"minimum": rng.choice([value, below]), "maximum": rng.choice([value, above])}
    keywords |= {"exclusiveMinimum": below, "exclusiveMaximum": above}
    if isinstance(value, int):
        keywords["multipleOf"] = rng.choice([step for step in (0.5, 1, 2, 3, 7) if value % step == 0])
        return value, {"type": rng.choice(["integer", "number"]), **some(rng, keywords)}
    return value, {"type": "number", **some(rng, keywords)}


def array(rng, depth):
    items = [instance(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    value, schemas = [item for item, _ in items], [schema for _, schema in items]
    schema = {"type": "array", **some(rng, {"minItems": len(value), "maxItems": len(value)})}
    if schemas:
        schema |= rng.choice([{"prefixItems": schemas}, {"items": {"anyOf": schemas}}])
    if len(set(map(str, value))) == len(value) and all(isinstance(item, str) for item in value):
        schema["uniqueItems"] = True
    return value, schema


def object_(rng, depth):
    members = {key: instance(rng, depth - 1) for key in rng.sample(KEYS, rng.randint(1, 4))}
    value = {key: item for key, (item, _) in members.items()}
    properties = {key: schema for key, (_, schema) in members.items()}
    schema = {"type": "object", "properties": properties}
    # Keys come in the schema's order, and those that it doesn't name come last.
    last = list(value)[-1]
    if rng.random() < 0.3:
        held = properties.pop(last)
        schema |= rng.choice([{"additionalProperties": held}, {"patternProperties": {f"^{last}$": held}}])
    schema["required"] = [key for key in properties if rng.random() < 0.5]
    schema["properties"] = {"unused": {"type": "null"}, **properties}
    return value, schema | some(rng, {"minProperties": len(value), "maxProperties": len(value)})


def instance(rng, depth):
    makers = [
        string,
        string,
        number,
        lambda rng: rng.choice([(True, {"type": "boolean"}), (None, {"type": "null"})]),
    ]
    if depth:
        makers += [lambda rng: array(rng, depth), lambda rng: object_(rng, depth)]
    value, schema = rng.choice(makers)(rng)
    other = rng.choice(
        [{"type": "null"}, {"type": "integer", "minimum": 5}, {"type": "array", "items": {"const": 1}}]
    )
    wrapped = [{"anyOf": [other, schema]}, {"allOf": [{}, schema]}, {"enum": ["other", value]}, {}]
    return value, rng.choice([*wrapped, schema, schema, schema, schema])


def some(rng, keywords):
    return {keyword: value for keyword, value in keywords.items() if rng.random() < 0.4}


def cases(seed, count):
    for rng in (random.Random(f"{seed} {at}") for at in range(count * SCALE)):
        value, schema = object_(rng, 3)
        jsonschema.validate(value, schema)
        yield rng, value, schema


def holds(value, test):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return test(value) or any(holds(item, test) for item in inner)


def test_an_answer_may_be_any_valid_value():
    for rng, value, schema in cases("answer", 60):
        constrained = Constrained(format=schema_format(schema))
        layout = rng.choice([{}, {"indent": 2}, {"separators": (",", ":")}])
        text = json.dumps(value, ensure_ascii=False, **layout)
        assert constrained.accepts(text), json.dumps([schema, text])
        assert not constrained.is_marked(text)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("family", [f for f in FAMILIES if f.has_calls], ids=lambda family: family.name)
def test_a_call_may_have_any_valid_arguments(family):
    for rng, value, schema in cases(family.name, 6):
        if isinstance(family.calls.arguments, Elements) and holds(value, lambda item: item is None):
            continue  # The template leaves such a member out, even a required one.
        use = ToolUse([tool("tide", schema)], rng.choice(["auto", "required"]))
        constrained = Constrained(family, use, start=Start.UNDECIDED, markers=rng.choice(sorted(MODELS)))
        text = family.write_calls([("tide", value, None)])
        if (
            isinstance(family.calls.arguments, Keywords)
            and "\\" in text
            and '"pattern"' in json.dumps(schema)
        ):
            # Under a pattern, a string with an escape takes double quotes.
            members = [f"{key}={json.dumps(item, ensure_ascii=False)}" for key, item in value.items()]
            text = family.write_calls([("tide", {}, None)]).replace("()", f"({', '.join(members)})")
        assert constrained.accepts(text), json.dumps([schema, text])
