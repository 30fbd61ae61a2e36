"""The readers of JSON, Python literals and bare values."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parsers.arguments.base_reader import Mistakes
from parsers.arguments.literal import LiteralReader
from tests.parsers import generated
from tests.parsers.harness import examples, read, strict_json

values = st.recursive(
    generated.scalars | st.text(max_size=5) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(generated.text, inner, max_size=3),
    max_leaves=6,
)


def repair(text, python=False):
    """Reads whole and character by character."""
    results = set()
    for pieces in ([text], text):
        mistakes = Mistakes()
        reader = LiteralReader([], mistakes, python=python)
        for piece in pieces:
            if not reader.done:
                reader.write(piece)
        reader.close()
        results.add(("".join(reader.out), mistakes.found))
    (result,) = results
    return result


@examples(100)
@given(values, st.booleans(), st.sampled_from([None, 2]))
def test_valid_json_passes_unchanged(value, ascii_only, indent):
    text = json.dumps({"v": value}, ensure_ascii=ascii_only, indent=indent)
    assert repair(text) == (text, False)


@examples(100)
@given(values)
def test_python_literals_are_read(value):
    text, repaired = repair(repr({"v": value}), python=True)
    assert (strict_json(text), repaired) == ({"v": value}, False)


@examples(200)
@given(st.text("{}[](),:=\"'\\ \nrux0d8e.-N", max_size=30), st.booleans())
def test_anything_becomes_strict_json(text, python):
    strict_json(repair("{" + text, python)[0])


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('"a\nb\tc"', "a\nb\tc"),
        (r'"C:\dir\u12 \d+"', r"C:\dir\u12 \d+"),
        (r'"it\'s"', "it's"),
        (r'"\ud83d!"', "\ufffd!"),
        ('"print("hi") now"', 'print("hi") now'),
        ("[1, 2,]", [1, 2]),
        ('["a" "b"]', ["a", "b"]),
        ("[1, [2}", [1, [2]]),
        ("[NaN, -Infinity, 1e999, 007]", ["NaN", "-Infinity", "1e999", "007"]),
        ("[True, None, .5, +1]", [True, None, 0.5, 1]),
        ("{k: 'x'}", {"k": "x"}),
        ("two words", "two words"),
    ],
)
def test_mistakes_are_repaired(written, value):
    text, repaired = repair('{"v": ' + written + "}")
    assert (strict_json(text), repaired) == ({"v": value}, True)


@pytest.mark.parametrize(
    ("written", "value"), [('"""a"b\n"""', 'a"b\n'), (r"r'\n'", r"\n"), ("(1, true,)", [1, True]), ("''", "")]
)
def test_python_spellings(written, value):
    assert read("pythonic", f"[put(text={written})]").calls == [("put", {"text": value})]


NULLABLE = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "3.5", "3.5"),
        ({"type": "integer"}, "0450", "0450"),
        ({"type": "integer"}, "True", "True"),
        ({"type": "integer"}, "9" * 5000, "9" * 5000),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, "[1, 2", [1, 2]),
        ({"type": ["array", "string"]}, "[1, 2", "[1, 2"),
        ({"type": "array"}, "[one, two", "[one, two"),
        ({"type": "array"}, "[1] or so", "[1] or so"),
        ({"type": "array"}, "{}", "{}"),
        ({"type": ["string", "integer"]}, "5", 5),
        ({"type": "string", "nullable": True}, "null", None),
        (NULLABLE, "None", None),
        (NULLABLE, "8000", "8000"),
        (NULLABLE, "None of it", "None of it"),
        ({"oneOf": [{"enum": ["None"]}, {"type": "null"}]}, "None", "None"),
        ({"enum": [1, 2]}, "2", 2),
        ({"const": "2"}, "2", "2"),
        ({"$ref": "#/$defs/a~1b"}, "2", 2),
        ({"allOf": [{"$ref": "#/properties/v"}, {"type": "string"}]}, "2", "2"),
        ({"description": "anything"}, "2", 2),
        ({"type": 7, "anyOf": "x", "$ref": "elsewhere.json"}, "x", "x"),
        (None, "2", "2"),
        (None, "[2]", [2]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bare_values_take_the_schemas_type(schema, written, value):
    tools = {"f": {"properties": {"v": schema} if schema else {}, "$defs": {"a/b": {"type": "integer"}}}}
    run = read("qwen_xml", f"<tool_call><function=f><parameter=v>\n{written}\n</parameter>", tools=tools)
    assert json.dumps(run.calls) == json.dumps([("f", {"v": value})])
