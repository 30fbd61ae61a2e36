"""Every template is served by a family that reads it back, and by a declared one where there is any."""

import re

import pytest

from parsers import CallSyntax, Family, Parser, Reasoning, Start, Switch, get_family
from parsers import family_registry as registry
from parsers.derivation import selection as search
from parsers.derivation.selection import CallSupport, family_of
from parsers.families import BUILT_IN
from parsers.syntax import TAUGHT
from tests.parsers.harness import TOKENIZERS, read
from tests.parsers.test_templates import NAMES, expected_family
from tests.support.invented import FORMATS, UNREADABLE, derived, invented
from tests.support.loaded import load
from tests.support.read_back import Subject, Verdict, from_trl, renamed, template_of
from tests.support.templates import SMOLLM2, SMOLLM3, TEMPLATES

# Templates whose source suggests no syntax for calls, and the family that reads those they write.
BY_READING = {
    r"laguna_v[34]": "glm47",
    r"laguna": "glm45",
    r"lfm2_(2_5|v2)": "lfm2",
    r"olmo3_instruct": "derived",
}
# Training templates write what their originals do, but for these. `benchmarks.read_back` checks them all.
ORIGINALS = [name for name in NAMES if not name.endswith("_training")]
ORIGINALS += ["deepseekv3_v5_training", "glm4_7_training"]
# One template for each way of writing.
DISTINCT = """
deepseek_r1_distill deepseek_r1_distill_v2 deepseekv3_v5 deepseekv4_1_flash gemma4 glm4_7 glm4moe_training
gptoss inkling laguna lfm2_2_5_vl_v2 llama3_1 mistral_medium_3_5 muse_spark nemotron_3_nano olmo3_instruct
qwen2_5 qwen3 qwen3_6 qwen3_coder_v2
""".split()  # noqa: SIM905
HERMES_CALL = '<tool_call>¶{"name": "$name", "arguments": $json}¶</tool_call>'


def start(family, tail):
    return Parser(family, TOKENIZERS["text"].vocabulary, prompt_tail=tail).start


@pytest.mark.sampled(15)
@pytest.mark.parametrize("name", ORIGINALS)
def test_trls_templates_read_back(name):
    subject = from_trl(name)
    found = subject.selection.found
    by_reading = (family for pattern, family in BY_READING.items() if re.match(pattern, name))
    assert (found and found.name) == next(by_reading, expected_family(name))
    if subject.selection.calls is CallSupport.KNOWN:
        assert subject.writes_calls()
        assert list(subject.problems()) == []
    else:
        assert not subject.writes_calls()


@pytest.mark.sampled(15)
@pytest.mark.parametrize("name", DISTINCT)
def test_with_every_marker_renamed(name):
    subject, original = Subject(renamed((TEMPLATES / f"{name}.jinja").read_text())), from_trl(name)
    assert subject.verdict() is Verdict.READ
    assert bool(subject.family.reasoning) == bool(original.family.reasoning)
    # Llama's calls have no marker to rename.
    assert subject.family.name == "derived" or name == "llama3_1"


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", FORMATS)
def test_formats_that_no_model_has(name):
    subject = Subject(FORMATS[name])
    assert (subject.family.name, subject.verdict()) == ("derived", Verdict.READ)
    assert subject.family.header == "<|who|>bot:"
    assert "</s>" not in repr(subject.family)


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param('$key="{{ value }}", ', id="every value is quoted"),
        pytest.param("$key={{ value }}, ", id="no value is quoted"),
        pytest.param("$key=$value", id="no commas"),
    ],
)
def test_keywords_that_a_template_garbles(pair):
    subject = Subject(invented("$name($pairs)", pair=pair, before="<py>[", separator=", ", after="]</py>"))
    assert subject.verdict() is Verdict.READ


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4moe", "deepseekv3_v5"])
def test_what_is_derived_is_what_a_declaration_says(name, monkeypatch):
    declared = from_trl(name).family
    monkeypatch.setattr(search._Search, "_declared", lambda _: [])
    monkeypatch.setattr("parsers.derivation.selection.detect_family", lambda *_: None)
    family = family_of(from_trl(name).template).family
    calls = [("tide", {"at": [1, 2], "port": "Brést"}, None), ("moon", {}, None)]
    assert family.name == "derived"
    assert family.write_calls(calls) == declared.write_calls(calls)
    assert family.reasoning == declared.reasoning


def test_a_wrong_detection_does_not_win():
    source = "{# <tool_call> <function= <parameter= #}"
    assert Subject(source + invented(HERMES_CALL)).family.calls == get_family("hermes").calls
    assert Subject(source + FORMATS["other keys"]).family.calls == derived("other keys").calls


def test_declared_calls_go_with_derived_reasoning():
    family = Subject(invented(HERMES_CALL)).family
    assert (family.calls, family.reasoning.opener) == (get_family("hermes").calls, "<muse>")


def test_a_family_of_another_package_comes_first_if_it_reads_back(monkeypatch):
    misfit = Family(name="misfit", calls=CallSyntax(opener="<x>"), fingerprints=(("<tool_call>",),))
    fit = Family(name="fit", reasoning=Reasoning(), calls=TAUGHT)
    for module in (registry, search):
        monkeypatch.setattr(module, "declared_families", lambda: (misfit, fit, *BUILT_IN))
    assert family_of(from_trl("qwen3").template).family.name == "fit"
    assert family_of(from_trl("qwen3_6").template).family.name == "qwen_xml"


def test_calls_that_nothing_reads_back_leave_the_reasoning():
    selection = Subject(UNREADABLE).selection
    assert (selection.calls, selection.family.calls, selection.family.reasoning.opener) == (
        CallSupport.UNREAD,
        None,
        "<muse>",
    )


@pytest.mark.parametrize(
    ("model", "name", "calls"),
    [(SMOLLM2, "plain", CallSupport.TAUGHT), (SMOLLM3, "hermes", CallSupport.KNOWN)],
)
def test_templates_that_write_no_past_calls(model, name, calls):
    selection = Subject(load(model)[0].chat_template).selection
    assert (selection.family.name, selection.calls, selection.family.calls) == (name, calls, TAUGHT)


def test_an_architecture_names_the_calls_that_a_template_does_not_write():
    assert from_trl("lfm2").selection.calls is CallSupport.UNREAD
    assert family_of(from_trl("lfm2").template, ["Lfm2ForCausalLM"]).family.name == "lfm2"


def test_the_header_is_learned():
    source = invented(HERMES_CALL, thought="<think>$thought</think>", prefill=" <think>¶")
    family = Subject(source).family
    assert family.name == "hermes"
    assert start(family, "<|who|>bot: <think>\n") is Start.OPEN
    assert start(family, "<|who|>bot:") is Start.UNDECIDED
    assert start(family, "<|who|>bot: An answer that quotes <think>") is Start.CLOSED


@pytest.mark.parametrize(
    ("prefill", "switch"),
    [
        (
            "{% if mood == 'on' %}<muse>{% elif mood == 'off' %}<muse></muse>{% endif %}",
            Switch("mood", "on", "off"),
        ),
        ("{% if hasty %}<muse></muse>{% endif %}", Switch("hasty", False, True)),
        ("{% if allowance == 0 %}<muse></muse>{% endif %}", Switch("allowance", None, 0)),
        (
            "{% set m = mode | default('deep') %}<muse>{% if m in ['no'] %}</muse>{% endif %}",
            Switch("mode", None, "no"),
        ),
    ],
)
@pytest.mark.parametrize("thought", ["<muse>$thought</muse>", ""], ids=["past reasoning", "none"])
def test_the_switch_is_derived(prefill, switch, thought):
    family = Subject(invented("<f>$name<with>$json</f>", prefill=prefill, thought=thought)).family
    assert (family.reasoning.opener, family.reasoning.closer) == ("<muse>", "</muse>")
    assert family.thinking.switches[0] == switch


def test_a_block_for_each_effort():
    prefill = "{% if reasoning_effort == 'low' %}<glance>{% else %}<muse>{% endif %}"
    family = Subject(invented("<f>$name<with>$json</f>", prefill=prefill)).family
    run = read(family, "Hm.</glance>Four.", tail="<|who|>bot:<glance>")
    assert (run.reasoning, run.content) == ("Hm.", "Four.")


@pytest.mark.parametrize(
    ("call", "new_id"),
    [
        ("{% if id | length != 9 %}{{ raise_exception('No.') }}{% endif %}<f>$name<with>$json</f>", r"\w{9}"),
        ("<f>{{ id[-9:] }}<n>$name<with>$json</f>", r"\w{9}"),
        ("<f>tools.$name/{{ loop.index0 }}<with>$json</f>", r"tools\.dim/3"),
        ("<f>$id<with>$json</f>", r"functions\.dim:3"),
        ("<f>$name<with>$json</f>", r"call_\w{24}"),
    ],
)
def test_call_ids_are_derived(call, new_id):
    subject = Subject(invented(call))
    assert re.fullmatch(new_id, subject.family.new_call_id("dim", 3))
    assert subject.verdict() is Verdict.READ


def test_flags_replace_their_half_of_a_derived_family():
    template = template_of(FORMATS["tagged"])
    family = family_of(template, (), None, "hermes").family
    assert (family.calls, family.reasoning.opener, family.header) == (TAUGHT, "<muse>", "<|who|>bot:")
    family = family_of(template, (), "qwen3", None).family
    assert (family.calls, family.reasoning.opener) == (derived("tagged").calls, "<think>")
    assert family_of(template_of(UNREADABLE), (), None, "hermes").calls is CallSupport.KNOWN


@pytest.mark.parametrize(
    "source", ["", "Hello", "{{ raise_exception('No.') }}", "{{ messages }}", "{{ messages | tojson }}"]
)
def test_a_template_that_is_none_gives_no_family(source):
    assert family_of(template_of(source)).family.reasoning is None


def test_a_template_that_refuses_calls_beside_empty_content():
    call = "{{ message.content[0].text }}<f>$name<with>$json</f>"
    assert family_of(template_of(invented(call))).family.calls.opener == "<f>"
