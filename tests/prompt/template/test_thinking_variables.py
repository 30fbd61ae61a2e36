"""Each template gets thinking and efforts in the variables and values that it reads."""

import pytest
from msgspec.structs import replace

from parsers.family import EFFORTS
from tests.prompt.samples import chat, say

HELLO = chat([say("user", "Hi.")])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3_8", "low low medium xhigh xhigh xhigh"),
        ("mistral_medium_3_5", "high high high high high high"),
        ("glm5_2", "high high high high max max"),
        ("glm5_3", "low low high high max max"),
        ("gptoss", "low low medium high high high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_understands(builder_for, name, expected):
    builder = builder_for(name)
    assert builder.reads_effort
    for effort, nearest in zip(EFFORTS, expected.split(), strict=True):
        wanted = builder.build(replace(HELLO, template_kwargs={"reasoning_effort": nearest}))
        assert builder.build(HELLO, thinking=True, effort=effort) == wanted


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4_7", "smollm2"])
def test_templates_without_an_effort(builder_for, name):
    assert not builder_for(name).reads_effort


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("qwen3_5_nothink", "<think>\n", "</think>\n\n"),
        ("deepseekv3_v5", "<think>", "</think>"),
        ("deepseekv4_1_flash", "<think>", "</think>"),
        ("qwen3", "assistant\n", "</think>\n\n"),
    ],
)
def test_the_switch_reaches_the_variable_that_the_template_reads(builder_for, name, on, off):
    assert builder_for(name).build(HELLO, thinking=True).tail.endswith(on)
    assert builder_for(name).build(HELLO, thinking=False).tail.endswith(off)


def test_a_template_with_only_an_effort_is_switched_by_it(builder_for):
    assert '"high"' in builder_for("mistral_medium_3_5").build(HELLO, thinking=True).text
    assert '"none"' in builder_for("mistral_medium_3_5").build(HELLO, thinking=False).text
    assert "Reasoning: low" in builder_for("gptoss").build(HELLO, thinking=False).text


def test_the_policy_wins_over_the_operators_defaults(builder_for):
    builder = builder_for("qwen3_6", default_kwargs={"enable_thinking": False})
    assert builder.build(HELLO).tail.endswith("</think>\n\n")
    assert builder.build(HELLO, thinking=True).tail.endswith("<think>\n")
