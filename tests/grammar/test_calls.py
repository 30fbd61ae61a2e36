import json

import jsonschema
import pytest

from app.errors import ApiError
from app.grammar import Format, ToolUse, family_for, needs_grammar
from parsers import Start, get_family
from tests.grammar.models import FAMILIES, MODELS, Constrained, schema_format, tool
from tests.parsers.harness import SCALE, message_boundary

SCHEMAS = {
    "tide": {
        "type": "object",
        "properties": {
            "port": {"type": "string"},
            "days": {"type": "integer", "minimum": 1, "maximum": 14},
            "unit": {"enum": ["m", "ft"]},
            "code": {"type": "string", "pattern": "^[A-Z]{2}.?$"},
            "note": {"anyOf": [{"type": "string", "maxLength": 20}, {"type": "null"}]},
            "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
        },
        "required": ["port", "days"],
        "additionalProperties": False,
        "$defs": {
            "stop": {
                "type": "object",
                "properties": {
                    "at": {"type": "string"},
                    "wet": {"type": "boolean"},
                    "km": {"type": "number"},
                },
                "required": ["at", "wet"],
                "additionalProperties": False,
            }
        },
    },
    "tide.now": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
GOOD = {"port": 'Brest "<b>"\n潮', "days": 2, "unit": "m", "stops": [{"at": "Île", "wet": True, "km": -1.5}]}
BAD = [
    ("moon", GOOD),
    ("tide", {"port": "Brest"}),
    ("tide", {"port": "Brest", "days": 15}),
    ("tide", {"port": "Brest", "days": 2, "unit": "km"}),
    ("tide", {"port": "Brest", "days": 2, "stops": [{"at": "Île"}]}),
    ("tide.now", {"port": "Brest"}),
]

every_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
with_calls = pytest.mark.parametrize("family", [f for f in FAMILIES if f.has_calls], ids=lambda f: f.name)
every_tokenizer = pytest.mark.parametrize("markers", MODELS)


def written(constrained, *calls):
    return constrained.family.write_calls([(name, arguments, None) for name, arguments in calls])


def check_calls(parsed):
    for call in parsed.calls:
        jsonschema.Draft202012Validator(SCHEMAS[call.name]).validate(json.loads(call.arguments))


@pytest.mark.sampled(12)
@every_family
@every_tokenizer
def test_a_required_call_is_one_that_fits_its_tool(family, markers):
    forced = Constrained(family, ToolUse(TOOLS, "required"), markers=markers)
    assert forced.accepts(written(forced, ("tide", GOOD)))
    assert forced.accepts(written(forced, ("tide.now", {}), ("tide", GOOD)))
    assert not forced.accepts("")
    assert not forced.accepts("No.", whole=False)
    for call in BAD:
        assert not forced.accepts(written(forced, call)), call


@pytest.mark.sampled(8)
@every_family
@every_tokenizer
def test_whatever_is_forced_reads_back_as_valid_calls(family, markers):
    forced = Constrained(family, ToolUse(TOOLS, "required"), start=Start.UNDECIDED, markers=markers)
    for parsed in forced.walks(5 * SCALE):
        assert parsed.calls
        assert not parsed.content.strip()
        check_calls(parsed)


@pytest.mark.sampled(12)
@with_calls
@every_tokenizer
def test_under_auto_every_call_is_strict_and_alone(family, markers):
    auto = Constrained(family, ToolUse(TOOLS, parallel=False), start=Start.UNDECIDED, markers=markers)
    lead = family.reasoning.answer_openers[0] if message_boundary(family) else ""
    for prose in ("High at six.", '{"name": "Ann"}', "[1] <b>", "Ask tide(port) or 'tide'."):
        assert auto.accepts(lead + prose)
    assert auto.accepts(written(auto, ("tide", GOOD)))
    for calls in ([BAD[1]], [("tide", GOOD)] * 2):
        text = written(auto, *calls)
        assert not auto.accepts(text) or not auto.parse(text).calls
    for parsed in auto.walks(5 * SCALE):
        assert len(parsed.calls) <= 1
        check_calls(parsed)


@with_calls
def test_a_named_function_is_called_once(family):
    named = Constrained(family, ToolUse(TOOLS, name="tide.now"))
    assert named.accepts(written(named, ("tide.now", {})))
    assert not named.accepts(written(named, ("tide", GOOD)))
    assert not named.accepts(written(named, ("tide.now", {}), ("tide.now", {})))


@with_calls
def test_a_tool_that_is_not_strict_takes_any_arguments_beside_one_that_is(family):
    auto = Constrained(family, ToolUse([*TOOLS, tool("moon", SCHEMAS["tide"], strict=False)]))
    assert auto.accepts(written(auto, ("moon", {"z": [1, {"a": None}], "port": "x"})))


@pytest.mark.sampled(2)
@with_calls
def test_tools_and_a_format_give_a_call_or_that_format(family):
    either = Constrained(family, ToolUse(TOOLS), Format("choice", ["yes", "no"]), Start.UNDECIDED)
    assert either.accepts(written(either, ("tide", GOOD)))
    for parsed in either.walks(5 * SCALE):
        assert parsed.content.strip() in ([""] if parsed.calls else ["yes", "no"])
        check_calls(parsed)


@pytest.mark.parametrize(
    ("family", "slip"),
    [
        ("hermes", '{"name": "tide", "arguments": {}}'),
        ("hermes", 'So {"name": "tide", "arguments": {"port": 1, "days": 0}}</tool_call>'),
        ("qwen_xml", "So <function=tide>\n</function>"),
        ("llama3_json", ' { "parameters": {}, "name": "tide"}'),
        ("pythonic", "[tide()]"),
    ],
)
@every_tokenizer
def test_slips_that_the_parser_mends_do_not_get_around_a_strict_schema(family, slip, markers):
    auto = Constrained(family, ToolUse(TOOLS), markers=markers)
    assert auto.parse(slip).calls
    assert not auto.accepts(slip)


def test_a_marker_token_cannot_be_spelled_in_ordinary_ones():
    forced = Constrained("hermes", ToolUse(TOOLS, "required"), markers="added")
    assert not forced.accepts(list(written(forced, ("tide", GOOD)).encode()))


def test_a_forced_call_keeps_to_a_schema_that_is_not_strict_if_that_is_valid():
    invalid = {"properties": {"port": {"type": "harbour"}}}
    tools = [tool("tide", SCHEMAS["tide"], strict=False), tool("moon", invalid, strict=False)]
    forced = Constrained("hermes", ToolUse(tools, "required"))
    assert not forced.accepts(written(forced, BAD[1]))
    assert forced.accepts(written(forced, ("moon", {"any": 1})))


@with_calls
def test_a_relaxed_keyword_leaves_the_rest_of_a_tool_enforced(family):
    tags = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    sets = tool("tag", {"properties": {"tags": tags}, "required": ["tags"]})
    strict = Constrained(family, ToolUse([*TOOLS, sets], "required"))
    assert strict.constraint.relaxed == ("uniqueItems",)
    assert "tag" in strict.constraint.validated_tools
    assert strict.accepts(written(strict, ("tag", {"tags": ["a", "a"]})))
    assert not strict.accepts(written(strict, ("tag", {})))
    assert "non-unique" in strict.builder.arguments_error(sets, '{"tags": ["a", "a"]}')


@pytest.mark.parametrize(
    ("family", "value", "is_validated"),
    [
        ("qwen_xml", {"type": ["string", "null"]}, False),
        ("qwen_xml", {"type": ["string", "integer"], "minimum": 10}, True),
        ("deepseek_v4", {"type": ["string", "integer"], "minimum": 10}, False),
        ("qwen_xml", {"type": "string", "format": "uri"}, True),
        ("minimax_m3", {"additionalProperties": {"type": "integer"}}, True),
    ],
)
def test_bare_values_are_validated_where_the_parser_may_read_them_otherwise(family, value, is_validated):
    strict = Constrained(family, ToolUse([tool("t", {"properties": {"a": value}})]))
    assert strict.constraint.validated_tools == ({"t"} if is_validated else set())


@pytest.mark.sampled(2)
@with_calls
@every_tokenizer
def test_a_tool_that_is_not_allowed_is_never_called(family, markers):
    narrowed = ToolUse([tool("tide", strict=False)], narrowed=True)
    assert needs_grammar(narrowed, None)
    auto = Constrained(family, narrowed, markers=markers)
    assert auto.accepts(written(auto, ("tide", GOOD)))
    excluded = written(auto, ("moon", GOOD))
    assert not auto.accepts(excluded) or not auto.parse(excluded).calls


def test_the_strict_level_binds_first_the_call_and_then_its_arguments():
    loose = [tool("tide", SCHEMAS["tide"], strict=False)]
    for level, takes_any_arguments in (("function", True), ("parameter", False)):
        use = ToolUse(loose, strict_level=level)
        assert needs_grammar(use, None)
        auto = Constrained("hermes", use)
        assert auto.accepts("No call.")
        assert not auto.accepts(written(auto, BAD[0]))
        assert auto.accepts(written(auto, BAD[1])) == takes_any_arguments


def test_an_answer_may_begin_as_a_call_does():
    person = schema_format({"properties": {"name": {"type": "string"}, "note": {"type": "string"}}})
    either = Constrained("llama3_json", ToolUse(TOOLS), person)
    for text in ('{"name": "tide", "note": ""}', '{"note": ""}', written(either, ("tide", GOOD))):
        assert either.accepts(text)


def test_too_many_schemas_are_refused_only_if_they_are_strict(monkeypatch):
    monkeypatch.setattr("app.grammar.rules.MAX_SYMBOLS", 2000)

    def tools(strict):
        wide = lambda n: {"properties": {f"p{n}_{at}": {"type": "null"} for at in range(20)}}  # noqa: E731
        return ToolUse([tool(f"t{n}", wide(n), strict) for n in range(60)], "required")

    assert Constrained("hermes", tools(False)).walks(1)[0].calls
    with pytest.raises(ApiError, match="too large"):
        Constrained("hermes", tools(True))


@pytest.mark.parametrize(
    ("family", "declared", "cause"),
    [
        ("hermes", tool("t", {"type": "string"}), "do not describe an object"),
        ("hermes", tool("t", {"properties": {"a": {"$ref": "#/b"}}}), "points to nothing"),
        ("hermes", tool('t"'), "can't spell"),
        ("qwen_xml", tool("t", {"required": ["a>b"]}), "can write"),
        (
            "qwen_xml",
            tool("t", {"properties": {"a": {"const": "</parameter>"}}, "required": ["a"]}),
            "can write",
        ),
    ],
)
def test_a_strict_tool_that_cannot_be_enforced_is_refused(family, declared, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        Constrained(family, ToolUse([declared]))
    assert (refusal.value.status, refusal.value.param) == (400, "tools")


def test_a_grammar_is_needed_only_where_something_is_promised():
    loose = [tool("t", strict=False)]
    assert not needs_grammar(None, None)
    assert not needs_grammar(ToolUse(loose), None)
    assert not needs_grammar(ToolUse(TOOLS, "none", parallel=False), None)
    for use in (
        ToolUse(TOOLS),
        ToolUse(loose, "required"),
        ToolUse(loose, name="t"),
        ToolUse(loose, parallel=False),
    ):
        assert needs_grammar(use, None)


def test_only_a_forced_call_lends_a_model_a_syntax():
    plain = get_family("plain")
    assert family_for(plain, ToolUse(TOOLS)) is plain
    assert family_for(plain, ToolUse(TOOLS, "required")).has_calls
    assert Constrained(plain, ToolUse(TOOLS)).accepts("Anything at all.")
