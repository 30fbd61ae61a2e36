"""Every flag of vLLM's own parser has a place here, and means the same in each of its spellings."""

import pytest

from app.cli.command_line import _find_option
from app.cli.flag_table import FLAG_RULES, SETTINGS, VLLM_FLAGS, Refused, SameAs, Takes, Unneeded
from app.cli.flags import parse_serve_flags
from app.errors import StartupError
from app.settings import Settings
from tests.cli.flags_page import FLAG_LIST, PAGE, page
from tests.cli.vllm_parser import flag_list, parsers


def flag_of(entry):
    return entry.partition(" ")[0].partition(".")[0]


def words_for(entry):
    """A command line that uses the entry."""
    if " " in entry or VLLM_FLAGS[flag_of(entry)].takes is Takes.NOTHING:
        return ["m", *entry.split()]
    return ["m", entry, "1"]


def test_our_list_is_vllms_parser():
    advice = "See who acts on each new flag, then run: python -m tests.cli.flags_page --read-vllm"
    assert FLAG_LIST.read_text() == flag_list(), advice


def test_every_flag_of_vllms_server_has_a_place():
    whole, engine = parsers()
    names = {action.option_strings[0] for action in whole._actions if action.option_strings}
    assert names - engine._option_string_actions.keys() - {*SETTINGS, *FLAG_RULES, "--config"} == set()


def test_no_rule_is_stale():
    assert [entry for entry in FLAG_RULES if flag_of(entry) not in VLLM_FLAGS] == []
    assert [entry for entry in FLAG_RULES if flag_of(entry) in SETTINGS] == []
    aliased = {rule.setting for rule in FLAG_RULES.values() if isinstance(rule, SameAs)}
    assert aliased <= Settings.model_fields.keys()


def test_a_rule_on_a_value_or_a_key_names_one_that_vllm_has():
    actions = parsers()[0]._option_string_actions
    for entry in FLAG_RULES:
        action, detail = actions[flag_of(entry)], entry[len(flag_of(entry)) + 1 :]
        if "." in entry:
            assert hasattr(action.default, detail), entry
        elif detail:
            assert detail in (action.choices or action.metavar), entry


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "Run: python -m tests.cli.flags_page"


def test_an_unneeded_flag_gets_a_line_and_stays_out_of_the_engine(capsys):
    for entry, rule in FLAG_RULES.items():
        if isinstance(rule, Unneeded):
            assert parse_serve_flags(words_for(entry))[1] == ["m"]
            assert capsys.readouterr().err == f"prefrontal: {entry} isn't needed: {rule.reason}\n"


def test_a_refusal_gives_the_reason_and_the_way_out():
    for entry, rule in FLAG_RULES.items():
        if isinstance(rule, Refused):
            with pytest.raises(StartupError) as refusal:
                parse_serve_flags(words_for(entry))
            assert str(refusal.value) == f"{entry} is not supported: {rule.reason} {rule.instead}"


def test_no_off_form_is_refused_or_passes_in_silence(capsys):
    for entry, rule in FLAG_RULES.items():
        if entry in VLLM_FLAGS and not isinstance(rule, SameAs):
            for spelling in VLLM_FLAGS[entry].off_names:
                assert parse_serve_flags(["m", spelling])[1] == ["m"]
                assert capsys.readouterr().err.startswith(f"prefrontal: {spelling} ")


def test_every_spelling_and_its_shortest_abbreviation_find_vllms_flag():
    actions = parsers()[0]._option_string_actions
    for spelling, action in actions.items():
        others = [other for other in actions if other != spelling]
        starts = (spelling[:length] for length in range(3, len(spelling)))
        shortest = next((start for start in starts if not any(o.startswith(start) for o in others)), spelling)
        for typed in {spelling, "--" + spelling[2:].replace("-", "_"), shortest} - SETTINGS.keys():
            if typed.startswith("--") == spelling.startswith("--"):
                option = _find_option(typed)
                assert (option.flag.name, option.spelling) == (action.option_strings[0], spelling)


@pytest.mark.parametrize(
    "line",
    [
        "m -tp 2 -pp=2 -n2 -r 1 -qfp8 -ep -dp 2 -dpl=1 -O3",
        "m -O 1 --max_model_len=32K --no-enable-prefix-caching --disable-chunked-prefill",
        "m -O=2 --max-model-len -1 --device-memory-utilization .5 --hf-token --seed 3",
        "--enforce-eag m --tensor-par 2 --kv_cache_memory 1g -dcp 2",
        "m -cc.mode=3 -cc.custom_ops+ -rms_norm,+silu --hf-overrides.rope_theta 5 --hf_overrides.a.b=x=y",
        "m --limit-mm-per-prompt.image 2 --ignore-patterns a b --cudagraph-capture-sizes 1 2 --dtype half",
        'm --structured-outputs-config {"backend":"guidance"} --mm-processor-cache-type lru',
    ],
)
def test_the_engine_gets_what_vllm_would_have_read(line):
    whole, _ = parsers()
    assert whole.parse_args(parse_serve_flags(line.split())[1]) == whole.parse_args(line.split())


@pytest.mark.parametrize(
    "line",
    [
        "-asc 3 --max-num-queued-tokens 100k --served_model_name a b --allow-cred",
        "-as 2 --max-num-queued-tokens=25.6k --api-k a b --no-allow-credentials --chat-template None",
        "--max_num_queued_tokens 2M --enable-force-include-usage --disable-force-include-usage",
        "--default-chat-template-kwargs.enable_thinking false --default_chat_template_kwargs.a.b=1k",
        "--default-chat.a+ x,y --default-chat.a+=z --default-chat.b_c -d",
        '--default-chat-template-kwargs.a 1 --default-chat-template-kwargs {"b":2}',
        "--port 1 --port 2 --tool-strict-level=function",
        '--allowed-origins ["https://a.example"] --ssl-cert-reqs 2 --response-role bot --return-tokens-as',
    ],
)
def test_a_setting_gets_the_value_that_vllm_would_have_read(line):
    settings, _ = parse_serve_flags(["m", *line.split()])
    theirs = parsers()[0].parse_args(["m", *line.split()])
    assert settings.model_fields_set
    for name in settings.model_fields_set:
        assert getattr(settings, name) == getattr(theirs, name)
