"""What the audit lets run and what it finds broken. The cases are model-written."""

import pytest

from parsers import Outcome, get_family
from tests.parsers.damage import FORMATS
from tests.parsers.harness import TOOLS, message_boundary, read

STRING = {"type": "string"}
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}}
ALL_TOOLS = TOOLS | {
    "sql": {"properties": {"query": STRING, "timeout": {"type": "integer"}}},
    "move": {"properties": {"to": STRING, "days": {"type": "integer"}}, "required": ["to", "days"]},
    "edit": {
        "properties": {
            "edits": {"type": "array", "items": {"type": "object"}},
            "tags": {"type": "array", "items": STRING},
            "at": POINT,
            "dry": {"type": "boolean"},
        }
    },
}
QUERY = "  DELETE FROM berths\nWHERE pier IN (3, 4) AND note = '{'"
# How each notation writes a call to NAME, whose arguments are BODY.
FORMS = {
    "hermes": '<tool_call>\n{"name": "NAME", "arguments": BODY}\n</tool_call>',
    "mistral": "[TOOL_CALLS]NAME[ARGS]BODY",
    "mistral_array": '[TOOL_CALLS][{"name": "NAME", "arguments": BODY}]',
    "gpt_oss": "<|channel|>commentary to=functions.NAME<|message|>BODY",
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>"
    "BODY<|tool_call_end|><|tool_calls_section_end|>",
    "deepseek_r1": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nBODY\n```"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "qwen_xml": "<tool_call>\n<function=NAME>\nBODY\n</function>\n</tool_call>",
    "glm45": "<tool_call>NAME\nBODY\n</tool_call>",
    "minimax_m2": '<minimax:tool_call>\n<invoke name="NAME">\nBODY\n</invoke>\n</minimax:tool_call>',
    "gemma4": "<|tool_call>call:NAME\nBODY\n<tool_call|>",
}
JSON_FAMILIES = ["hermes", "mistral", "mistral_array", "gpt_oss", "kimi_k2"]


def call(family, name, body, after=""):
    output = FORMS[family].replace("NAME", name).replace("BODY", body) + after
    return read(family, output, ("added", "text"), tools=ALL_TOOLS)


def parameter(key, value, closer="</parameter>"):
    return f"<parameter={key}>\n{value}\n{closer}\n"


@pytest.mark.parametrize("family", FORMS)
def test_raw_text_goes_whole_to_the_only_string_parameter(family):
    # In an outer object, the text's edges can't be told from that object's spaces and braces.
    text = QUERY.strip().replace("{", "a") if '"arguments"' in FORMS[family] else QUERY
    run = call(family, "sql", text)
    assert (run.content, run.calls, run.outcomes) == ("", [("sql", {"query": text})], [Outcome.REPAIRED])


@pytest.mark.parametrize("family", FORMS)
@pytest.mark.parametrize("name", ["put", "dim", "move"], ids=["two strings", "no string", "more is required"])
def test_raw_text_with_no_certain_place_is_broken_and_not_lost(family, name):
    run = call(family, name, "to Brest,\nthen home")
    assert (run.content, run.outcomes) == ("", [Outcome.BROKEN])
    assert "to Brest,\\nthen home" in run.result.calls[0].arguments


@pytest.mark.parametrize(
    "text",
    ['query="SELECT 1"', "<query>SELECT 1</query>", 'Here: {"query": "SELECT 1"}', '["a"]', "```sql\nA\n```"],
)
def test_arguments_in_another_notation_are_not_taken_for_raw_text(text):
    assert call("kimi_k2", "sql", text).outcomes == [Outcome.BROKEN]


@pytest.mark.parametrize("family", JSON_FAMILIES)
@pytest.mark.parametrize(
    ("name", "body", "arguments"),
    [
        ("sql", '"SELECT \\"a\\""', {"query": 'SELECT "a"'}),
        ("sql", '"{\\"query\\": \\"A\\"}"', {"query": "A"}),
        ("sql", '{"query": "a 5" nail"}', {"query": 'a 5" nail'}),
        ("sql", '{"query": "if (a == "b") {"}', {"query": 'if (a == "b") {'}),
        ("sql", '{query": "A"}', {"query": "A"}),
        ("edit", '{"edits": [{"n": 1}, {"n": 2}, "dry": true}', {"edits": [{"n": 1}, {"n": 2}], "dry": True}),
        ("edit", '{"edits": [{"n": 1, {"m": 2}]}', {"edits": [{"n": 1}, {"m": 2}]}),
        ("edit", '{"tags": ["dry", "at", "dry": true}', {"tags": ["dry", "at"], "dry": True}),
    ],
)
def test_json_with_one_reading_is_repaired(family, name, body, arguments):
    run = call(family, name, body)
    assert (run.content, run.calls, run.outcomes) == ("", [(name, arguments)], [Outcome.REPAIRED])


@pytest.mark.parametrize("family", JSON_FAMILIES)
@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("dim", '{"level": 4, "level": 5}'),
        ("dim", '{"level": 1, "level": true}'),
        ("edit", '{"at": {"x": 1, "x": 2}}'),
        ("dim", '{"level": }'),
        ("put", '{"text": Hello, world}'),
        ("put", '{"text": a[0]}'),
        ("put", '{"text": "print("a", "b")"}'),
        ("put", '{"text": "{"a": "x", "path": "y"}"}'),
        ("put", '{"path": "a""text": "b"}'),
        ("put", '{"path": "C:\\berths\\"}'),
        ("put", '{"text": """a"""}'),
        ("put", '{"path": "a" + "b"}'),
        ("put", '{"path": `a`}'),
        ("edit", '{"tags": ["red, "blue"]}'),
        ("edit", '{"tags": "red"]}'),
        ("edit", '{"tags": [1 2]}'),
        ("edit", '{"tags": ["a", "other": 1}'),
        ("edit", '{"at": {"x": 1, "dry": true}'),
        ("edit", '{"at": {"x": 1}}, "other": true}'),
        ("move", '{"to": "Brest",}'),
        ("unknown", '{"to": "Brest",}'),
    ],
)
def test_json_in_doubt_is_broken(family, name, body):
    run = call(family, name, body)
    assert (run.content, run.outcomes) == ("", [Outcome.BROKEN])


@pytest.mark.parametrize(
    "body",
    [
        parameter("path", "a") + "hello",
        parameter("path", "a") + "hi\n</parameter>",
        parameter("path", "a") + "<mode>x</mode>",
        parameter("path", "a") + "<paramter_text>\nhi\n</parameter>",
        parameter("path", "a") + parameter("path", "b"),
        parameter("path", "a", "</junk>") + parameter("text", "hi"),
        parameter("path", "a", "</prameter") + parameter("text", "hi"),
        parameter("path", "a", "") + "<text>hi</text>",
        "<parameter=text>\n<text>a</text>",
        parameter("text", "<tool_call>\n<function=dim>\n" + parameter("level", 4) + "</function>\nand so on"),
    ],
)
def test_tagged_parameters_in_doubt_are_broken(body):
    assert call("qwen_xml", "put", body).outcomes == [Outcome.BROKEN]


@pytest.mark.parametrize("text", ["<p>Tide <b>table</b></p>", "<div>\n<br>\nDone.", "path = 3"])
def test_a_value_that_lacks_its_closer_keeps_its_own_tags(text):
    assert call("qwen_xml", "put", f"<parameter=text>\n{text}").calls == [("put", {"text": text})]


@pytest.mark.parametrize("name", ["qwen_xml", "seed_oss", "glm47", "deepseek_v4", "minimax_m2", "minimax_m3"])
def test_xml_in_a_value_is_whole_even_if_it_names_a_parameter_that_is_left_out(name):
    family = get_family(name)
    for text in (
        "<text>a</text><path>b</path>",
        "<call><arg><value>3</value></arg></call>",
        '/// <param name="path">The file.</param>',
        "x</parameter>y",
    ):
        run = read(family, family.write_calls([("put", {"text": text}, None)]), ("added",))
        assert (run.calls, run.outcomes) == ([("put", {"text": text})], [Outcome.WHOLE])


@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("hermes", '<tool_call>{"name": "put", "arguments": {"text": "rm -r /tmp/bu'),
        ("hermes", '<tool_call>{"name": "edit", "arguments": {"tags": ["a"'),
        ("hermes", '<tool_call>{"name": "move", "arguments": {"days": 3'),
        ("qwen_xml", "<tool_call><function=put><parameter=text>\nrm -r /tmp/bu"),
        ("kimi_k2", FORMS["kimi_k2"].replace("NAME", "sql").partition("BODY")[0] + "DELETE FROM berths"),
    ],
)
def test_an_output_that_ends_in_a_value_is_not_closed_up(family, output):
    assert read(family, output, ("added",), tools=ALL_TOOLS).outcomes == [Outcome.BROKEN]


@pytest.mark.parametrize(
    ("family", "rest", "content", "outcomes"),
    [
        ("hermes", " Done.", " Done.", [Outcome.REPAIRED]),
        ("hermes", " Then:\n" + FORMS["hermes"], " Then:\n", [Outcome.REPAIRED, Outcome.WHOLE]),
        ("hermes", " and more\n</tool_call> Done.", " Done.", [Outcome.BROKEN]),
        ("hermes", ', "dry": true}', "", [Outcome.BROKEN]),
        ("mistral", " Done.", " Done.", [Outcome.WHOLE]),
        ("mistral", '{"level": 5}', "", [Outcome.BROKEN]),
        ("gpt_oss", " and more", "", [Outcome.BROKEN]),
    ],
)
def test_text_after_the_arguments_is_prose_only_outside_the_calls_markers(family, rest, content, outcomes):
    output = FORMS[family].removesuffix("\n</tool_call>") + rest
    run = read(family, output.replace("NAME", "dim").replace("BODY", '{"level": 4}'))
    assert (run.content, run.outcomes) == (content, outcomes)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("family", FORMATS, ids=lambda family: family.name)
def test_the_start_of_a_tag_before_a_real_one_is_no_near_miss(family):
    for text in ("a</", "a<", "a<|", "a[", "a</x"):
        content = "" if family.calls.unmarked else text + message_boundary(family)
        output = content + family.write_calls([("put", {"text": text}, None)])
        run = read(family, output, ("added",))
        assert (run.content, run.calls) == (content and text, [("put", {"text": text})])
