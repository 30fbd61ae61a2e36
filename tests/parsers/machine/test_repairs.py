"""Mistakes that models are reported to make, and text that resembles them. The cases are model-written."""

import pytest

from parsers import Outcome, Parser, get_family
from tests.parsers.harness import HEADER, TOKENIZERS, TOOLS, Run, read

DIM = [("dim", {"level": 4})]
PUT = [("put", {"path": "a.txt", "text": "hi"})]
PING = [("ping", {})]
JSON = '{"name": "dim", "arguments": {"level": 4}}'
LEVEL = "<parameter=level>\n4\n</parameter>\n"
INVOKE = '<@invoke name="dim">\n<@parameter name="level" string="false">4</@parameter>\n</@invoke>'
TO_DIM = 'to=functions.dim <|constrain|>json<|message|>{"level": 4}'
KIMI = '<|tool_calls_section_begin|><|tool_call_begin|>{}<|tool_call_argument_begin|>{{"level": 4}}'


def quickly(family, output, **options):
    """`@` stands for DeepSeek's mark, and `^` for Gemma's quote."""
    return read(family, output.replace("@", "｜DSML｜").replace("^", '<|"|>'), ("special", "text"), **options)


@pytest.mark.parametrize(
    ("family", "output", "calls"),
    [
        # A marker or delimiter left out, doubled or stray.
        ("glm47", "<tool_call>dim<arg_key>level</arg_key>4</arg_value></tool_call>", DIM),
        (
            "glm47",
            "<tool_call>dim<arg_key>level</arg_key></arg_key><arg_value>4</arg_value></tool_call>",
            DIM,
        ),
        ("glm47", "dim<arg_key>level</arg_key><arg_value>4</arg_value></tool_call>", DIM),
        (
            "qwen_xml",
            f"<tool_call>\n<function=dim>\n{LEVEL}</function>\n</function>\n</junk>\n</tool_call>",
            DIM,
        ),
        ("qwen_xml", f"<tool_call>\n<function=dim\n{LEVEL}</function>\n</tool_call>", DIM),
        (
            "qwen_xml",
            "<tool_call><function=put><parameter=path>\na.txt\n</parameter>\ntext>\nhi\n</parameter>",
            PUT,
        ),
        (
            "qwen_xml",
            "<tool_call><function=dim><parameter=level\n4\n</parameter\n</function></tool_call>",
            DIM,
        ),
        ("qwen_xml", '<tool_call><function name="dim"><parameter name="level">4</parameter></function>', DIM),
        ("deepseek_v4", INVOKE.replace('"false">', '"false"'), DIM),
        ("gemma4", "<|tool_call>call:put{path:a.txt^,text:^hi^}<tool_call|>", PUT),
        ("gemma4", "<|tool_call>call:put{path:^a.txt^,text:^hi}<tool_call|>", PUT),
        ("gemma4", "<|tool_call>call:put{path:^a.txt,text:^hi^}<tool_call|>", PUT),
        ("gemma4", "<|tool_call>call:put{path^a.txt^,text:^hi^}<tool_call|>", PUT),
        ("gemma4", "<|tool_call>dim{level:4}<tool_call|><tool_call|>", DIM),
        (
            "hermes",
            '<tool_call>{"name": "put", "arguments": {"path": "a.txt", "text": "hi}}\n</tool_call>',
            PUT,
        ),
        (
            "hermes",
            '<tool_call>{"name": "put", "arguments": {"path": "a.txt, "text": "hi"}}</tool_call>',
            PUT,
        ),
        ("hermes", '<tool_call>{"name": "dim", arguments": {"level": 4}}</tool_call>', DIM),
        ("mistral", '[TOOL_CALLS]dim[ARGS]"level": 4}', DIM),
        # A self-closing call.
        ("deepseek_v4", '<@tool_calls>\n<@invoke name="ping"/>\n</@tool_calls>', PING),
        ("minimax_m2", '<minimax:tool_call><invoke name="ping" /></minimax:tool_call>', PING),
        ("qwen_xml", "<tool_call>\n<function=ping/>\n</tool_call>", PING),
        # JSON inside another notation's markers.
        ("qwen_xml", f"<tool_call>\n{JSON}\n</tool_call>", DIM),
        ("glm47", '<tool_call>dim{"level": 4}</tool_call>', DIM),
        ("gemma4", f"<|tool_call>{JSON}<tool_call|>", DIM),
        ("mistral", f"[TOOL_CALLS][{JSON}, {JSON}]", DIM * 2),
        # A whole answer that is one call.
        ("hermes", f"```json\n{JSON}\n```", DIM),
        ("qwen_xml", f"{JSON}\n", DIM),
        ("glm47", f"```\n{JSON}\n```", DIM),
        ("qwen_xml", f"```xml\n<tool_call>\n<function=dim>\n{LEVEL}</function>\n</tool_call>\n```", DIM),
        ("pythonic", "```python\n[dim(level=4)]\n```", DIM),
        # A wrong or junk section, channel, recipient or id.
        ("deepseek_v4", f"<@function_calls>\n{INVOKE}\n</@function_calls>", DIM),
        ("hermes", f"<tools>\n{JSON}\n</tools>", DIM),
        ("hermes", "<tool_call>" + JSON.replace("dim", "functions.dim"), DIM),
        ("gpt_oss", f" to=functions.dim<|channel|>commentary {TO_DIM}", DIM),
        ("gpt_oss", f"<|channel|>commentary? {TO_DIM}", DIM),
        ("gpt_oss", f"<|channel|>commentary to=assistant<|channel|>commentary {TO_DIM}", DIM),
        ("kimi_k2", KIMI.format("functions.dim"), DIM),
        # A near miss of a tag.
        ("minimax_m2", '<minimax:tool_call\n<invoke name="ping">\n</invoke>\n</minimax:tool_call>', PING),
        ("hermes", f"<tool_call\n{JSON}\n</tool_call >", DIM),
        ("kimi_k2", KIMI.format("functions.dim:0") + "<tool_call_end><|tool_calls_section_end", DIM),
        ("deepseek_v4", INVOKE.replace("</@", "</｜@｜"), DIM),
        ("deepseek_v4", INVOKE.replace("</@", "</|DSML|"), DIM),
        *(
            ("qwen_xml", f"<tool_call><function=put>{path}<parameter=text>\nhi\n{closer}</function>", PUT)
            for closer in (
                "</ parameter>",
                "</parameter >",
                "</minimax:parameter>",
                "</argument>",
                "</Param>",
            )
            for path in (f"<parameter=path>\na.txt\n{closer}\n", "<path>a.txt</path>\n")
        ),
        (
            "qwen_xml",
            "<tool_call><function=put><parameter=path>a.txt</parameter><text>hi</text></function>",
            PUT,
        ),
        ("qwen_xml", "<tool_call><function=dim><param=level>\n4\n</param>\n</function></tool_call>", DIM),
        # A key comes twice, with one value.
        ("qwen_xml", f"<tool_call>\n<function=dim>\n{LEVEL}{LEVEL}</function>\n</tool_call>", DIM),
        ("mistral", '[TOOL_CALLS]put[ARGS]{"path": "a.txt", "path": "a.txt", "text": "hi"}', PUT),
        ("hermes", '<tool_call>{"name": "dim", "name": "dim", "arguments": {"level": 4}}</tool_call>', DIM),
        # An equals sign for a colon.
        ("gemma4", "<|tool_call>call:put{text:^hi^,path='a.txt'}<tool_call|>", PUT),
        ("hermes", '<tool_call>{"name"="dim", "arguments"={"level"=4}}</tool_call>', DIM),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_mistake_is_repaired(family, output, calls):
    run = quickly(family, output)
    assert (run.reasoning, run.content, run.calls) == ("", "", calls)
    assert Outcome.REPAIRED in run.outcomes


@pytest.mark.parametrize(
    ("family", "tail", "output"),
    [
        ("gemma4", "<|channel>thought\n<channel|>", "<|channel>thought\n<channel|>Six."),
        ("hermes", HEADER + "<think>\n\n</think>\n\n", "<think>\n\n</think>\n\nSix."),
        ("glm47", HEADER + "</think>", "</think>Six."),
        ("gpt_oss", "", "<|channel|>final?<|message|>Six."),
    ],
)
def test_empty_reasoning_and_junk_before_the_answer_are_dropped(family, tail, output):
    run = quickly(family, output, tail=tail)
    assert (run.reasoning, run.content) == ("", "Six.")


@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("hermes", '```json\n{"name": "Ada", "arguments": {"age": 4}}\n```'),
        ("hermes", f"```json\n{JSON}\n```\nThat would dim it."),
        ("hermes", f"Like this:\n```json\n{JSON}\n```"),
        ("hermes", "```python\ndim(level=4)\n```"),
        ("qwen_xml", f"{JSON} is the other format."),
        ("qwen_xml", "<tool_call>\n<function=dim> comes first, and </function>\n</tool_call>"),
        ("qwen_xml", "<tool_call>\n<function=dim>\n...\n</function>\n</tool_call>\nis how it looks."),
        ("qwen_xml", '{"name": "dim", "arguments": {"level": 4, "level": 5}}'),
        ("glm47", "ping"),
        ("glm47", "dim the lights, then write </tool_call> and <arg_key>."),
        ("glm47", "<arg_value>ping</arg_value></tool_call>"),
        ("gemma4", "call: me at six"),
    ],
)
def test_text_that_resembles_a_damaged_call_stays_text(family, output):
    run = quickly(family, output)
    assert (run.content, run.calls) == (output, [])


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "glm47", "deepseek_v4", "gemma4", "minimax_m2"])
def test_a_value_about_markup_survives(name):
    family = get_family(name)
    syntax = family.calls
    opener, closer = (syntax.opener or syntax.before_name).strip(), syntax.closer
    for text in (
        closer,
        f"{opener} x",
        f"x\n{closer}",
        f'"{opener}", "{closer}"\n',
        "a,path:1}",
        "a,path:",
        "a\n",
    ):
        calls = [("put", {"text": text, "path": "p"}), ("put", {"path": "p", "text": text})]
        run = read(family, family.write_calls([(*call, None) for call in calls]), ("added",))
        assert (run.content, run.calls, set(run.outcomes)) == ("", calls, {Outcome.WHOLE})


def test_a_marker_spelled_in_ordinary_tokens_is_no_misnamed_one():
    tokenizer = TOKENIZERS["added"]
    ids = tokenizer.encode(["So <tool_", "call>", JSON, "</tool_", "call>"])
    assert Run("hermes", ids, tokenizer).calls == []


def test_under_a_grammar_prose_is_never_repaired_into_a_call():
    output = f"```json\n{JSON}\n```"
    assert quickly("hermes", output, constrained=True).content == output


def test_an_answer_waits_only_if_it_begins_as_a_tools_name_does():
    tokenizer = TOKENIZERS["added"]
    for word, sent in (("The", "The"), ("pi", "")):
        parser = Parser(get_family("glm47"), tokenizer.vocabulary, tools=TOOLS)
        assert parser.parse_delta([tokenizer.piece(word.encode())]).content == sent
