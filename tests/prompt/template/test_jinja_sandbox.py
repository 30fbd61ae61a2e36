"""The sandbox's shortcuts give what Jinja gives, and allow no more."""

from unittest.mock import Mock, PropertyMock

import pytest
from jinja2.runtime import LoopContext, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from app.prompt import PromptError
from app.prompt.template.chat_template import ChatTemplate
from app.prompt.template.jinja_sandbox import SANDBOX
from tests.prompt.samples import chat, say

VALUES = {
    "role": "user",
    "null": None,
    "off": False,
    "items": 1,
    "_hidden": 2,
    "call": len,
    "fill": "{}".format,
}


def loop_at_second_item():
    loop = LoopContext("abc", Undefined)
    next(loop), next(loop)
    return loop


def outcome(value):
    """Jinja makes a new object each time for what is undefined or wrapped."""
    if isinstance(value, Undefined):
        return value._undefined_exception, value._undefined_message
    if callable(value):
        return type(value), getattr(value, "__name__", None)
    return value


@pytest.mark.parametrize("obj", [VALUES, Namespace(VALUES), loop_at_second_item(), "text", [1]], ids=type)
def test_the_shortcut_gives_what_jinja_gives(obj):
    for name in {*dir(type(obj)), *VALUES, "absent", "_Namespace__attrs"}:
        expected = ImmutableSandboxedEnvironment.getattr(SANDBOX, obj, name)
        assert outcome(SANDBOX.getattr(obj, name)) == outcome(expected), name


@pytest.mark.parametrize("obj", [VALUES, Namespace(VALUES), loop_at_second_item(), "text", [1]], ids=type)
def test_a_compiled_read_gives_what_jinja_gives(obj):
    plain = ImmutableSandboxedEnvironment()
    for name in {*VALUES, "absent", "keys", "pop", "strip", "format", "first", "cycle", "__class__"}:
        for source in (f"x.{name}", f"loop.{name}", f"x['{name}']"):
            ours, theirs = (
                each.compile_expression(source, undefined_to_none=False) for each in (SANDBOX, plain)
            )
            assert outcome(ours(x=obj, loop=obj)) == outcome(theirs(x=obj, loop=obj)), source


def search(body):
    """A template that runs `body` in a loop, and prints what it found."""
    start = "{% set s = namespace(found=false, at=-1) %}{% for i in range(5) %}"
    return (
        start
        + body.replace("FIND", "{% set s.at = i %}{% set s.found = i == 2 %}")
        + "{% endfor %}{{ s.at }}"
    )


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.get('role').replace('u', 'U') }}{{ m.get('no', 1) }}{% endfor %}",
        "{% for m in messages %}{{ m.content.split(sep='i') }}{{ m.items() | list }}{% endfor %}",
        search("{% if not s.found %}FIND{% endif %}"),
        search("{% if s.found %}{% else %}FIND{% endif %}"),
        search("{% if s.found %}{% elif i %}FIND{% endif %}"),
        search("{% if not s.found %}FIND{% else %}{{ i }}{% endif %}"),
        search("{% if not s.found %}FIND{% elif i %}{{ i }}{% endif %}"),
        search("{% if not s.found %}FIND{% endif %}{{ i }}"),
        search("{% if s.found %}{{ i }}{% else %}FIND{% endif %}"),
        search("{% if not loop.first %}FIND{% endif %}"),
        search("{% if not i.real %}FIND{% endif %}"),
    ],
)
def test_a_template_prints_what_it_prints_in_plain_jinja(source):
    messages = [say("user", "Hi.")]
    expected = ImmutableSandboxedEnvironment().from_string(source).render(messages=messages)
    assert ChatTemplate(source, {}).render(messages, {}).text == expected


@pytest.mark.parametrize("guard", ["{% if not s.found %}", "{% if s.found %}{% else %}"])
def test_a_search_ends_once_it_has_found(guard):
    source = "{% for i in range(1000) %}" + guard + "{{ s.find() }}{% endif %}{% endfor %}"
    state = Mock(find=lambda: "here")
    type(state).found = found = PropertyMock(side_effect=[False, *[True] * 999])
    assert ChatTemplate(source, {}).render([], {"s": state}).text == "here"
    assert found.call_count == 2


@pytest.mark.parametrize(
    "expression",
    [
        "messages.append(1)",
        "messages[0].update(a=1)",
        "messages[0].pop('role')",
        "messages[0]['clear']()",
        "messages[0].__class__.__name__",
        "messages[0].content.__class__.__name__",
        "messages[0].get.__self__.keys()",
        "'{0.__class__.__name__}'.format(messages)",
        "'{a.__class__.__name__}'.format_map({'a': 1})",
        "namespace(a=1).__class__.__name__",
        "namespace(a=1)._Namespace__attrs.keys()",
        "raise_exception.__globals__.keys()",
    ],
)
def test_the_sandbox_refuses(builder_for, expression):
    with pytest.raises(PromptError, match="unsafe"):
        builder_for("x{{ " + expression + " }}").build(chat([say("user", "Hi.")]))
