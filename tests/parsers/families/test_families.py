"""Each family's own spelling, written out here so that it doesn't rest on the family's data."""

import re

import pytest

from parsers import Outcome, get_family
from tests.parsers.generated import tools_for
from tests.parsers.harness import read

CALLS = [("tide", {"port": "Brest"}), ("moon", {"days": 2})]
ARRAY = '[{"name": "tide", "arguments": {"port": "Brest"}}, {"name": "moon", "arguments": {"days": 2}}]'
DSML = (
    '<think>Hm.</think>\n\n<@{0}>\n<@invoke name="tide">\n<@parameter name="port" string="true">Brest'
    '</@parameter>\n</@invoke>\n<@invoke name="moon">\n<@parameter name="days">2</@parameter>\n'
    "</@invoke>\n</@{0}>"
)
SAMPLES = [
    (
        "seed_oss",
        "<seed:think>Hm.</seed:think>\n<seed:tool_call>\n<function=tide>\n<parameter=port>Brest</parameter>\n"
        "</function>\n</seed:tool_call>\n<seed:tool_call>\n<function=moon>\n<parameter=days>2</parameter>\n"
        "</function>\n</seed:tool_call>",
    ),
    ("deepseek_v32", DSML.format("function_calls").replace("@", "｜DSML｜")),
    ("deepseek_v4", DSML.format("tool_calls").replace("@", "｜DSML｜")),
    ("deepseek_v4", DSML.format("toolcalls").replace("@", "｜DSML｜")),
    (
        "ling3",
        "<think>Hm.</think><tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Brest</arg_value>\n"
        "</tool_call>\n<tool_call>moon<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
    ),
    (
        "kimi_k2",
        "<think>Hm.<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>"
        '{"port": "Brest"}<|tool_call_end|> <|tool_call_begin|> functions.moon:1 '
        '<|tool_call_argument_begin|> {"days": 2}<|tool_call_end|><|tool_calls_section_end|>',
    ),
    (
        "kimi_k3",
        "<|open|>think<|sep|>Hm.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|>"
        '<|open|>tools<|sep|><|open|>call tool="tide" index="1"<|sep|><|open|>argument key="port"'
        ' type="string"'
        '<|sep|>Brest<|close|>argument<|sep|><|close|>call<|sep|><|open|>call tool="moon" index="2"<|sep|>'
        '<|open|>argument key="days" type="number"<|sep|>2<|close|>argument<|sep|><|close|>call<|sep|>'
        "<|close|>tools<|sep|><|close|>message<|sep|>",
    ),
    (
        "minimax_m2",
        '<think>Hm.\n</think>\n\n<minimax:tool_call>\n<invoke name="tide">\n<parameter name="port">Brest'
        '</parameter>\n</invoke>\n<invoke name="moon">\n<parameter name="days">2</parameter>\n</invoke>\n'
        "</minimax:tool_call>",
    ),
    (
        "minimax_m3",
        '<mm:think>Hm.</mm:think>@<tool_call>\n@<invoke name="tide">@<port>Brest@</port>@</invoke>\n'
        '@<invoke name="moon">@<days>2@</days>@</invoke>\n@</tool_call>'.replace("@", "]<]minimax[>["),
    ),
    (
        "gpt_oss",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>analysis to=functions.tide "
        '<|constrain|>json<|message|>{"port": "Brest"}<|call|><|start|>assistant to=functions.moon'
        '<|channel|>commentary json<|message|>{"days": 2}',
    ),
    (
        "inkling",
        "<|content_thinking|>Hm.<|end_message|><|message_model|>tide<|content_invoke_tool_json|>"
        '{"name":"tide","args":{"port":"Brest"}}<|end_message|><|message_model|><|content_invoke_tool_json|>'
        '{"name": "moon", "args": {"days": 2}}<|end_message|>',
    ),
    (
        "muse",
        " to=self<|message|>Hm.<|eom|><|start|>assistant to=tide<|message|><atem:function_calls>\n"
        '<atem:invoke name="tide">\n'
        '<atem:parameter name="port">Brest</atem:parameter>\n</atem:invoke>\n<atem:invoke name="moon">\n'
        '<atem:parameter name="days">2</atem:parameter>\n</atem:invoke>\n</atem:function_calls>',
    ),
    (
        "cohere",
        '<|START_THINKING|>Hm.<|END_THINKING|><|START_ACTION|>[{"tool_call_id": "0", "tool_name": "tide", '
        '"parameters": {"port": "Brest"}}, {"parameters": {"days": 2}, "tool_name": "moon"}] <|END_ACTION|>',
    ),
    ("mistral", '[THINK]Hm.[/THINK][TOOL_CALLS]tide[ARGS]{"port": "Brest"}[TOOL_CALLS]moon{"days": 2}'),
    ("mistral_array", "[TOOL_CALLS] " + ARRAY.replace("}},", '}, "id": "abcdefghi"},')),
    ("granite3", "<think>Hm.</think><|tool_call|>" + ARRAY),
    ("granite3", "<tool_call> " + ARRAY),
    (
        "ergo",
        '<ctrl1>Hm.<ctrl2><ctrl3>{"name":"tide","arguments":{"port":"Brest"}}<ctrl4>'
        '<ctrl3>{"name":"moon","arguments":{"days":2}}<ctrl4>',
    ),
    ("llama3_json", "<|python_tag|>" + ARRAY[1:-1].replace("},", "};").replace("arguments", "parameters")),
    ("pythonic", '[tide(port="Brest"), moon(days=2)]'),
    ("llama4_pythonic", "<|python_start|>[tide(port='Brest'),\n moon(days = 2),]<|python_end|>"),
]


@pytest.mark.parametrize(("family", "output"), SAMPLES, ids=[family for family, _ in SAMPLES])
def test_calls(family, output):
    run = read(family, output, tools=tools_for(CALLS))
    assert (run.reasoning, run.content, run.calls) == ("Hm." if "Hm." in output else "", "", CALLS)
    assert set(run.outcomes) == {Outcome.WHOLE}


@pytest.mark.parametrize(
    ("family", "output", "reasoning", "content"),
    [
        ("granite3", "<think>A</think>\n<response>B</response>", "A", "B"),
        ("granite3", "<response>B</response>", "", "<response>B</response>"),
        ("granite3_2", "Here's my thought process:\nA\n\nHere is my response: B", "A", "B"),
        ("minimax_m3", "</mm:think>B", "", "B"),
        ("cohere", "<|START_THINKING|>A<|END_THINKING|><|START_TEXT|>B<|END_TEXT|>", "A", "B"),
        ("cohere", "<|START_RESPONSE|>B<|END_RESPONSE|>", "", "B"),
        ("hunyuan", "<think>\nA\n</think>\n<answer>\nB\n</answer>", "A", "B"),
        ("apertus_inner", "<|inner_prefix|>A<|inner_suffix|>B", "A", "B"),
        ("muse", "<|message|>A<|eom|><|start|>assistant to=user<|message|>B", "A", "B"),
        ("gemma4", "<|channel>thought\n<channel|>B", "", "B"),
        ("gpt_oss", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("gpt_oss", "<|channel|>commentary<|message|>B<|end|>", "", "B"),
        ("kimi_k3", "<|open|>response<|sep|>B<|close|>response<|sep|><|close|>message<|sep|>", "", "B"),
    ],
)
def test_frames_around_the_answer(family, output, reasoning, content):
    run = read(family, output)
    assert (run.reasoning, run.content) == (reasoning, content)


def test_a_stated_type_wins_over_the_schema():
    family = get_family("kimi_k3")
    arguments = {"level": "3", 'a"&amp;': [1]}
    assert read(family, family.write_calls([("dim", arguments, None)])).calls == [("dim", arguments)]


def test_ids_that_the_model_writes_are_kept():
    kimi = get_family("kimi_k2").write_calls([("ping", {}, "functions.ping:7")])
    assert read("kimi_k2", kimi).result.calls[0].id == "functions.ping:7"
    assert read("mistral", "[TOOL_CALLS]ping[CALL_ID]abcdefghi[ARGS]{}").result.calls[0].id == "abcdefghi"


@pytest.mark.parametrize(
    ("family", "form"), [("mistral", "[a-zA-Z0-9]{9}"), ("kimi_k2", r"functions\.ping:4"), ("hermes", r"\w+")]
)
def test_call_ids_fit_the_family(family, form):
    family = get_family(family)
    new = family.new_call_id("ping", 4)
    repaired = family.repair_call_id("toolu_01", "ping", 4)
    assert re.fullmatch(form, new)
    assert re.fullmatch(form, repaired)
    assert family.repair_call_id(new, "ping", 9) == new
    assert family.repair_call_id("toolu_01", "ping", 4) == repaired


@pytest.mark.parametrize(
    ("family", "enabled", "effort", "variables"),
    [
        ("hermes", False, None, {"enable_thinking": False}),
        ("hermes", None, None, {}),
        ("qwen_xml", True, "high", {"enable_thinking": True, "reasoning_effort": "xhigh"}),
        ("deepseek_v4", None, "none", {"enable_thinking": False, "thinking_mode": "chat"}),
        ("minimax_m3", True, None, {"thinking_mode": "enabled"}),
        ("seed_oss", False, None, {"thinking_budget": 0}),
        ("seed_oss", True, None, {}),
        ("gpt_oss", False, "high", {"reasoning_effort": "low"}),
        ("mistral", True, "low", {"reasoning_effort": "high"}),
        ("nemotron_v3", None, "minimal", {"low_effort": True}),
    ],
)
def test_thinking_variables(family, enabled, effort, variables):
    names = {"enable_thinking", "reasoning_effort", "thinking_mode", "thinking_budget", "low_effort"}
    assert get_family(family).thinking_variables(enabled, effort, names) == variables
