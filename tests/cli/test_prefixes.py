import pytest

from app.cli.inspection import inspect_model, prefix_lines
from tests.prompt.conftest import make_builder
from tests.support.templates import SMOLLM2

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


def test_the_report_has_it():
    assert f"Prefix cache tool loop: {EXTENDS}" in inspect_model(SMOLLM2)
