"""Any schema is refused or kept to, or else a value that misses it is marked."""

import json
import random

import jsonschema
import pytest

from app.errors import ApiError
from app.grammar import ToolUse
from tests.grammar.fuzz import fuzz
from tests.grammar.generated import TYPES, random_schema
from tests.grammar.models import Constrained, schema_format, tool
from tests.parsers.harness import SCALE


def schemas(count, junk=0.0):
    for rng in map(random.Random, range(count * SCALE)):
        yield random_schema(rng, 2, junk) | {"$defs": {"d": {"type": rng.choice(TYPES)}}}


def test_what_is_written_fits_the_schema():
    kept = 0
    for schema in schemas(120):
        try:
            constrained = Constrained(format=schema_format(schema))
        except ApiError:
            continue
        kept += 1
        for parsed in constrained.walks(3, longest=5000):
            fits = jsonschema.Draft202012Validator(schema).is_valid(json.loads(parsed.content))
            assert fits != constrained.is_marked(parsed.content), (schema, parsed.content)
    assert kept > 80


def test_a_malformed_schema_raises_nothing_but_a_refusal():
    outcomes = set()
    for at, schema in enumerate(schemas(200, junk=0.4)):
        family = ("hermes", "qwen_xml", "gemma4", "pythonic", "minimax_m3")[at % 5]
        try:
            Constrained(family, ToolUse([tool("t", {"properties": {"p": schema}, "$defs": schema["$defs"]})]))
            outcomes.add(200)
        except ApiError as refusal:
            outcomes.add(refusal.status)
    assert outcomes == {200, 400}


@pytest.mark.slow
def test_a_short_run_of_the_fuzzer_finds_no_fault():
    outcomes = fuzz(range(12 * SCALE))
    assert {"served", "refused"} <= outcomes.keys() <= {"served", "refused", "refused at a cap"}
