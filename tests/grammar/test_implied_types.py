"""The parser, the grammar and the prompt give a schema the same types."""

import json
import random

import pytest

from app.grammar import ToolUse
from app.grammar.rules import Rules, Unenforceable
from app.grammar.schema_graph import Document
from app.grammar.typed_schemas import by_type
from app.prompt.tools.tool_fitting import ToolFitter
from parsers.schema import Schema
from tests.grammar.generated import TYPES, random_schema
from tests.grammar.models import Constrained, schema_format, tool

VALUES = {"string": "123", "number": 123, "boolean": True, "null": None, "array": [], "object": {}}
IMPLIED = [
    ({"maxLength": 5}, "string"),
    ({"pattern": "^[0-9]+$"}, "string"),
    ({"format": "path"}, "string"),
    ({"format": "int32"}, "number"),
    ({"minimum": 1}, "number"),
    ({"maxItems": 2}, "array"),
    ({"additionalProperties": False}, "object"),
    ({"anyOf": [{"maxLength": 5}, {"minLength": 9}]}, "string"),
    ({"allOf": [{"description": "A code."}, {"maxLength": 5}]}, "string"),
    ({"maxLength": 5, "minimum": None}, "string"),
    ({"maxLength": 5, "allOf": [{"type": "number"}]}, "number"),
]


def with_parameter(schema):
    return {"type": "object", "properties": {"p": schema}, "required": ["p"]}


def type_in_prompt(schema):
    """The type that a template is given if it can't render a parameter without one."""

    def render(form):
        parameters = form["function"]["parameters"]["properties"].values()
        return (
            json.dumps(form) if all(isinstance(each, dict) and "type" in each for each in parameters) else ""
        )

    function = {"name": "t", "parameters": with_parameter(schema)}
    [form] = ToolFitter(render).fit([{"type": "function", "function": function}])
    return form["function"]["parameters"]["properties"]["p"]["type"]


@pytest.mark.parametrize(("schema", "name"), IMPLIED, ids=str)
def test_the_parser_the_grammar_and_the_prompt_agree_on_an_implied_type(schema, name):
    assert Schema.of(schema).types - {"integer"} == {name}
    answers = Constrained(format=schema_format(schema)).sentences(list(map(json.dumps, VALUES.values())))
    assert answers == [json.dumps(VALUES[name])]
    assert type_in_prompt(schema) == name


@pytest.mark.parametrize(("schema", "name"), IMPLIED, ids=str)
def test_a_bare_value_is_read_back_with_its_implied_type_and_needs_no_validation(schema, name):
    strict = Constrained("qwen_xml", ToolUse([tool("t", with_parameter(schema))], "required"))
    text = strict.family.write_calls([("t", {"p": VALUES[name]}, None)])
    assert strict.accepts(text)
    assert json.loads(strict.parse(text).calls[0].arguments) == {"p": VALUES[name]}
    assert not strict.constraint.validated_tools


def test_a_parameter_whose_type_depends_on_the_option_of_a_union_is_validated():
    options = [with_parameter({"type": "string"}), with_parameter({"type": "integer", "maximum": 9})]
    strict = Constrained("qwen_xml", ToolUse([tool("t", {"anyOf": options})], "required"))
    text = strict.family.write_calls([("t", {"p": "123"}, None)])
    assert strict.accepts(text)
    assert json.loads(strict.parse(text).calls[0].arguments) == {"p": 123}
    assert strict.constraint.validated_tools == {"t"}


def test_the_parser_knows_every_type_that_the_grammar_allows_in_a_random_schema():
    compared = 0
    for rng in map(random.Random, range(500)):
        schema = random_schema(rng, 2, junk=0) | {"$defs": {"d": {"type": rng.choice(TYPES)}}}
        try:
            document = Document(schema, Rules())
            allowed = {each.type for each in by_type(document, [document.root])}
        except Unenforceable:
            continue
        compared += 1
        assert allowed <= Schema.of(schema).types, schema
    assert compared > 400
