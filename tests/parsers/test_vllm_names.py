"""Every name that vLLM's two parser flags take is one that ours take."""

import pytest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from parsers import choose_family
from parsers.family_registry import check_parser_names
from tests.support.invented import derived

FLAGS = [(name, None) for name in ReasoningParserManager.list_registered()]
FLAGS += [(None, name) for name in ToolParserManager.list_registered()]


def test_the_registries_are_read():
    assert {("qwen3", None), (None, "hermes"), (None, "xlam")} < set(FLAGS)


@pytest.mark.parametrize(("reasoning_parser", "tool_call_parser"), FLAGS)
def test_a_name_gives_a_declared_or_a_derived_family(reasoning_parser, tool_call_parser):
    check_parser_names(reasoning_parser, tool_call_parser)
    family = choose_family(derived("tagged"), reasoning_parser, tool_call_parser)
    assert family.reasoning and family.calls


def test_a_name_that_is_left_to_an_unreadable_template_gets_one_line():
    with pytest.raises(
        LookupError, match=r"\A--tool-call-parser xlam .* nothing reads this template back.*\Z"
    ):
        choose_family(None, None, "xlam")
    with pytest.raises(LookupError, match=r"\A--reasoning-parser hy_v3 .*\Z"):
        choose_family(None, "hy_v3", None)
    with pytest.raises(LookupError, match="Unknown reasoning parser"):
        check_parser_names("nope", None)
