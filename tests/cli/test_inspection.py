import pytest

from app.cli.inspection import inspect_model, prefix_lines
from app.errors import StartupError
from tests.prompt.conftest import make_builder
from tests.support.invented import FORMATS, PYTHON_DICT, UNREADABLE
from tests.support.templates import SMOLLM2, TEMPLATES


def inspect(template, **options):
    return inspect_model(SMOLLM2, chat_template=str(TEMPLATES / f"{template}.jinja"), **options)


def test_a_model_with_a_switch_and_efforts():
    report = inspect("qwen3_8")
    assert "qwen_xml (detected)" in report
    assert "default: on" in report
    assert "off: enable_thinking=false; the reply starts with the answer" in report
    assert 'high, xhigh, max: enable_thinking=true, reasoning_effort="xhigh"' in report
    assert "late system messages: sent as notes, in their place" in report
    assert "survives template and parser" in report


@pytest.mark.slow
def test_a_model_of_no_family():
    report = inspect_model(SMOLLM2)
    assert "none detected" in report
    assert "tools: described in the system message" in report
    assert "the prompt teaches a syntax" in report
    assert "survives template and parser" in report


@pytest.mark.slow
def test_a_derived_family_is_printed_as_a_declaration():
    report = inspect_model(SMOLLM2, chat_template=FORMATS["tagged"])
    findings, _, module = report.partition("\n\n")
    assert "derived (derived from the template)" in findings
    assert 'off: mood="brisk"; the reply starts with the answer' in findings
    assert "survives template and parser" in findings
    names = {}
    exec(module, names)
    assert names["FAMILY"].write_calls([("ping", {}, None)]) == '<use tool="ping">\n</use>'


@pytest.mark.slow
def test_calls_that_nothing_reads_back():
    report = inspect_model(SMOLLM2, chat_template=UNREADABLE)
    assert "no family reads them back" in report
    assert "not tried" in report


@pytest.mark.slow
def test_a_wrong_parser_flag_shows_as_a_failed_call():
    report = inspect("qwen3_5_nothink", tool_call_parser="mistral")
    assert "(from flags; detected: qwen_xml)" in report
    assert "default: off" in report
    assert "FAILS: the parser found no call" in report


def test_mistakes_get_one_line(tmp_path):
    with pytest.raises(StartupError, match="is empty"):
        inspect_model(str(tmp_path))
    (tmp_path / "notes.txt").touch()
    with pytest.raises(StartupError, match=r"Can't load the tokenizer of [^\n]*$"):
        inspect_model(str(tmp_path))
    with pytest.raises(StartupError, match="Can't read the chat template"):
        inspect("absent")
    with pytest.raises(StartupError, match="Unknown tool-call parser"):
        inspect("qwen3", tool_call_parser="absent")


@pytest.mark.slow
def test_the_report_says_where_a_syntax_came_from():
    report = inspect_model(SMOLLM2, chat_template=PYTHON_DICT)
    assert "read as its prompt teaches them" in report
    assert "{'arguments': <the-dict>, 'name': <which>}" in report
    assert "survives template and parser" in report
    assert "used unchecked" in inspect("lfm2", tool_call_parser="lfm2")


EXTENDS = "extends the last prompt"
TOOLS_LAST = (
    "{% set last = messages|selectattr('role', 'eq', 'user')|list|last %}{% for m in messages %}"
    "{% if m is sameas last %}{{ tools|tojson }}{% endif %}{{ m.content }}|{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "tool_loop", "new_turn"),
    [
        ("qwen2_5", EXTENDS, EXTENDS),
        ("qwen3_6", EXTENDS, "the template drops past reasoning"),
        (TOOLS_LAST, EXTENDS, "the template moves the tools"),
        (
            "{% for m in messages %}{{ m.content }}|{% endfor %}Go",
            "only its ending 'Go'",
            "only its ending 'Go'",
        ),
        (
            "{{ messages|length }}{% for m in messages %}{{ m.content }}{% endfor %}",
            "rewrites it from '2",
            "from '6",
        ),
    ],
)
def test_it_says_whether_a_prompt_extends_the_last_and_why_not(template, tool_loop, new_turn):
    lines = prefix_lines(make_builder(template))
    assert tool_loop in lines[0]
    assert new_turn in lines[1]


def test_the_report_has_a_row_for_the_prefix_cache():
    assert f"Prefix cache tool loop: {EXTENDS}" in inspect_model(SMOLLM2)


def test_a_folder_without_a_tokenizer_gets_whole_sentences(tmp_path):
    with pytest.raises(StartupError, match=f"The folder {tmp_path} is empty"):
        inspect_model(str(tmp_path))
    (tmp_path / "README.md").touch()
    with pytest.raises(StartupError, match=r"^Can't load the tokenizer of [^\n]*\.$"):
        inspect_model(str(tmp_path))
