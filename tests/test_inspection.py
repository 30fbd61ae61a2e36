import pytest

from app.errors import StartupError
from app.inspection import inspect_model
from tests.support.templates import SMOLLM2, TEMPLATES


def inspect(template, **options):
    return inspect_model(SMOLLM2, chat_template=str(TEMPLATES / f"{template}.jinja"), **options)


def test_a_model_with_a_switch_and_efforts():
    report = inspect("qwen3_8")
    assert "qwen_xml (detected)" in report
    assert "default: on" in report
    assert "off: enable_thinking=false; the reply starts with the answer" in report
    assert 'high, xhigh, max: enable_thinking=true, reasoning_effort="xhigh"' in report
    assert "late system messages: moved to the front" in report
    assert "survives template and parser" in report


def test_a_model_of_no_family():
    report = inspect_model(SMOLLM2)
    assert "none detected" in report
    assert "tools: described in the system message" in report
    assert "not tried" in report


def test_a_wrong_parser_flag_shows_as_a_failed_call():
    report = inspect("qwen3_5_nothink", tool_call_parser="mistral")
    assert "(from flags; detected: qwen_xml)" in report
    assert "default: off" in report
    assert "FAILS: the parser found no call" in report


def test_mistakes_get_one_line(tmp_path):
    with pytest.raises(StartupError, match=r"Can't load the tokenizer of [^\n]*$"):
        inspect_model(str(tmp_path))
    with pytest.raises(StartupError, match="Can't read the chat template"):
        inspect("absent")
    with pytest.raises(StartupError, match="Unknown tool-call parser"):
        inspect("qwen3", tool_call_parser="absent")
