"""Calls as models miswrite them, and text that only looks like one."""

import pytest

from parsers import Outcome
from tests.parsers.harness import read

DIM = [("dim", {"level": 3})]


def xml(name, *parameters):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters)
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("body", "repaired"),
    [
        ('{"name":"dim","arguments":{"level":3}}</tool_call>', 0),
        ('{"arguments": {"level": 3}, "name": "dim"}</tool_call>', 0),
        ('{"type": "function", "name": "dim", "parameters": {"level": 3}}</tool_call>', 0),
        ('{"name": "dim", "arguments": "{\\"level\\": 3}"}</tool_call>', 1),
        ("{'name': 'dim', 'arguments': {'level': 3,}}</tool_call>", 1),
        ('{{"name": "dim", "arguments": {{"level": 3}}}}</tool_call>', 1),
        ('{"type": "function", "function": {"name": "dim", "arguments": {"level": 3}}}</tool_call>', 1),
        ('{"name": "dim", "level": 3}</tool_call>', 1),
        ('{"name": "dim", "arguments": {}, "level": 3}</tool_call>', 1),
        ('{"name": "dim", "arguments": {"level": 3}\n</tool_call>', 1),
        ('{"name": "dim", "arguments": {"level": 3\n</tool_call>', 1),
        ('{"name": "dim", "arguments": {"level": 3}}', 1),
        ('{"name": "dim", "arguments": {"level": 3', 1),
    ],
)
def test_json_calls(body, repaired):
    run = read("hermes", "<tool_call>\n" + body)
    assert (run.content, run.calls) == ("", DIM)
    assert run.outcomes == [Outcome.REPAIRED if repaired else Outcome.WHOLE]


@pytest.mark.parametrize("rest", ["}", ', "arguments": null}', ', "arguments": ""}', ', "arguments": '])
def test_no_arguments_are_an_empty_object(rest):
    assert read("hermes", '<tool_call>{"name": "ping"' + rest).result.calls[0].arguments == "{}"


def test_a_call_ends_the_one_that_lacks_its_closers():
    run = read("hermes", '<tool_call>{"name": "dim", "arguments": {"level": 3\n<tool_call>{"name": "ping"}')
    assert run.calls == [*DIM, ("ping", {})]


@pytest.mark.parametrize(
    ("family", "output", "content"),
    [
        ("hermes", '{"name": "dim", "arguments": {"level": 3}}', ""),
        ("hermes", 'So.\n{"name": "dim", "arguments": {"level": 3}}\n</tool_call>', "So.\n"),
        ("qwen_xml", "So.<function=dim><parameter=level>3</parameter></function> Done.", "So. Done."),
        ("qwen_xml", "<tool_call>\n<function=dim>\n<parameter=level>\n3\n</function>\n</tool_call>", ""),
        ("qwen_xml", "<tool_call>\n<function=dim>\n<parameter=level>\n3\n</parameter>\n</tool_call>", ""),
        ("qwen_xml", "<tool_call>\n<function=dim>\n<parameter=level>\n3\n</parameter>", ""),
        ("qwen_xml", "<tool_call>\n<function=dim>\n<parameter=level>\n3", ""),
        ("qwen_xml", '<tool_call>\n<function=dim>\n{"level": 3}\n</function>\n</tool_call>', ""),
        ("glm47", "<tool_call>dim<arg_key>level</arg_key><arg_value>3</tool_call>", ""),
        (
            "minimax_m2",
            "<invoke name=dim><parameter name='level'>3</parameter></invoke></minimax:tool_call>",
            "",
        ),
        ("deepseek_v31", '<｜tool▁call▁begin｜>dim<｜tool▁sep｜>{"level": 3}<｜tool▁call▁end｜>', ""),
    ],
)
def test_missing_wrappers_and_closers(family, output, content):
    run = read(family, output)
    assert (run.content, run.calls) == (content, DIM)


@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("hermes", "Put <tool_call> and </tool_call> around it."),
        ("hermes", '<tool_call>\n{"arguments": {"level": 3}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "di'),
        ("hermes", 'Send {"name": "dim", "arguments": {"level": 3}} to it.'),
        ("hermes", '{"name": "dim", "age": 3}'),
        ("qwen_xml", "<function=other>\n</function>"),
        ("qwen_xml", "Write <function=dim> first."),
        ("glm47", "Put <tool_call> and </tool_call> around it."),
        ("glm47", "Grep for <tool_call>s"),
        ("llama3_json", '{"name": "Bob", "parameters": {}}'),
        ("llama3_json", "<|python_tag|>print(1)"),
        ("pythonic", "[print(1), 2]"),
        ("pythonic", "[dim] is a tool."),
        ("mistral", "[TOOL_CALLS] comes first."),
    ],
)
def test_text_that_is_no_call(family, output):
    run = read(family, output)
    assert (run.content, run.calls) == (output, [])


def test_a_value_may_end_in_the_middle_of_a_marker_token():
    run = read("mistral_array", '[TOOL_CALLS][{"arguments": a[TOOL_CALLS]b, "name": "put"}]')
    assert "b" in run.content + "".join(call.arguments for call in run.result.calls)
    assert run.calls == []


def test_a_draft_without_its_wrapper_stays_reasoning():
    assert read("qwen_xml", "<think><function=ping></function></think>So.").calls == []


def test_an_undeclared_name_in_a_whole_wrapper_is_a_call():
    assert read("qwen_xml", xml("other")).calls == [("other", {})]


@pytest.mark.parametrize(
    "text",
    [
        "x</parameter>y",
        "</parameter>\n",
        "\n\n a\n",
        "",
        "</think><tool_call>",
        "a\n</function>\nb",
        "\n<parameter=x>",
    ],
)
def test_a_bare_value_keeps_its_text(text):
    assert read("qwen_xml", xml("put", ("text", text), ("path", "p"))).calls == [
        ("put", {"text": text, "path": "p"})
    ]


def test_a_parameter_that_is_due_ends_an_unclosed_value():
    output = xml("put", ("path", "p"), ("text", "t")).replace("</parameter>\n", "", 1)
    assert read("qwen_xml", output).calls == [("put", {"path": "p", "text": "t"})]


@pytest.mark.parametrize(
    ("family", "output", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "put", "arguments": {"path": "a b', '{"path": "a b'),
        ("hermes", '<tool_call>{"name": "dim", "arguments": {"level": 3', '{"level": 3'),
        ("hermes", '<tool_call>{"name": "dim", "arguments": {"level": 3}', '{"level": 3}'),
        ("hermes", '<tool_call>{"name": "dim", "argu', "{"),
        ("qwen_xml", "<tool_call><function=dim><parameter=level>\n3", '{"level": 3'),
        ("qwen_xml", "<tool_call><function=put><parameter=path>\na\n</parameter>\n", '{"path": "a"'),
        ("qwen_xml", "<tool_call><function=put>\n<param", '{"$unread": "\\n<param'),
        ("qwen_xml", "<tool_call><function=dim><parameter=x>\n['a", '{"x": "[\'a'),
        ("hermes", '<tool_call>{"name": "dim", "arguments": {"level": hi', '{"level": "hi'),
    ],
)
def test_a_cut_call_is_not_closed_up(family, output, arguments):
    run = read(family, output, truncated=True)
    assert (run.content, run.result.calls[0].arguments) == ("", arguments)
    assert run.outcomes == [Outcome.WHOLE if arguments.endswith("}") else Outcome.CUT]
