import pytest
from jinja2.runtime import LoopContext, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from app.prompt import PromptError
from app.prompt.template.sandbox import SANDBOX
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
