"""The cases are model-written, some after faults that were reported against other servers."""

import re

import pytest

from tests.prompt.samples import call, chat, say


def calls(*ids):
    """The argument of the call at position n is Cn, and its tool is fn."""
    made = [call(each, {"port": f"C{n}"}, f"f{n}") for n, each in enumerate(ids)]
    return say("assistant", None, tool_calls=made)


def result(text, call_id=None, **fields):
    return say("tool", text, tool_call_id=call_id, **fields)


def prompt(builder, *messages):
    return builder.build(chat([say("user", "Go."), *messages])).text


CASES = {
    "out of order": ([calls("a", "b"), result("R1", "b"), result("R0", "a")], ["R0", "R1"]),
    "a repeated id": (
        [calls("a", "b", "a"), result("R0", "a"), result("R2", "a"), result("R1", "b")],
        ["R0", "R1", "R2"],
    ),
    "no ids": ([calls(None, None), result("R0"), result("R1")], ["R0", "R1"]),
    "one without an id": ([calls("a", "b"), result("R1"), result("R0", "a")], ["R0", "R1"]),
    "names for ids": ([calls("a", "b"), result("R1", name="f1"), result("R0", name="f0")], ["R0", "R1"]),
    "an unknown id": (
        [calls("a", "b"), result("R9", "x"), result("R1", "b"), result("R0", "a")],
        ["R0", "R1", "R9"],
    ),
    "the first unanswered": ([calls("a", "b"), result("R1", "b")], ["(This call has no result.)", "R1"]),
    "the last unanswered": ([calls("a", "b"), result("R0", "a")], ["R0"]),
    "one answered twice": (
        [calls("a", "b"), result("R0", "a"), result("R1", "b"), result("R9", "a")],
        ["R0\n\nR9", "R1"],
    ),
    "a user between": (
        [calls("a", "b"), result("R1", "b"), say("user", "Wait."), result("R0", "a")],
        ["R0", "R1"],
    ),
    "a message for each call": ([calls("a"), calls("b"), result("R1", "b"), result("R0", "a")], ["R0", "R1"]),
    "after a later call": (
        [calls("a"), say("user", "And?"), calls("b"), result("R0", "a"), result("R1", "b")],
        ["R1", "Result of the earlier call to f0:\nR0"],
    ),
}


# Gemma's template renders no calls, so they are written as text.
@pytest.mark.parametrize("template", ["qwen3_6", "gemma"])
@pytest.mark.parametrize("case", CASES)
def test_results_take_the_positions_of_their_calls(builder_for, template, case):
    messages, expected = CASES[case]
    text = prompt(builder_for(template), *messages)
    assert re.findall(r"<tool_response>\n(.*?)\n</tool_response>", text, re.DOTALL) == expected


def test_a_template_that_prints_ids_needs_no_stand_in_for_a_result(builder_for):
    template = (
        "{% for m in messages %}{% for c in m.tool_calls %}[{{ c.id }} {{ c.function.arguments|tojson }}]"
        "{% endfor %}{{ m.tool_call_id }} {{ m.content }}{% endfor %}"
    )
    assert prompt(builder_for(template), calls("a", "b"), result("R1", "b")).endswith('"C1"}] b R1')


@pytest.mark.parametrize("template", ["gemma4", "gptoss"])
def test_calls_that_share_an_id_keep_their_own_results(builder_for, template):
    text = prompt(builder_for(template), calls("a", "a"), result("R0", "a"), result("R1", "a"))
    assert re.findall(r"(f\d)(?:(?!f\d).)*(R\d)", text) == [("f0", "R0"), ("f1", "R1")]


def test_ids_that_recur_are_told_apart_for_a_template_that_searches_the_whole_history(builder_for):
    template = (
        "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments|tojson }}{% endfor %}"
        "{% for other in messages %}{% for c in other.tool_calls if c.id == m.tool_call_id %}"
        "[{{ c.function.name }}]{% endfor %}{% endfor %}{{ m.content }}{% endfor %}"
    )
    text = prompt(
        builder_for(template),
        calls("a"),
        result("R0", "a"),
        calls("b", "a"),
        result("R1", "b"),
        result("R2", "a"),
    )
    assert re.findall(r"(?:\[\w+\])+R\d", text) == ["[f0]R0", "[f0]R1", "[f1]R2"]
