"""For `prefrontal inspect`: whether each prompt of a session extends the last, as the prefix cache needs."""

from os.path import commonprefix

from app.prompt import Conversation, Message, Prompt, PromptBuilder, PromptError, Tool, ToolCall

_RULES = "Give times in UTC."
_ASKED = "When is high tide in Brest?"
_PAST_REASONING = "The almanac will say."
_RESULT = "High at noon."
_DESCRIPTION = "Reads the almanac."
_TOOL = Tool("tide", _DESCRIPTION, {"type": "object", "properties": {"port": {"type": "string"}}})


def prefix_lines(builder: PromptBuilder) -> list[str]:
    """A line for a tool loop, and one for the user's next turn."""
    asked = [Message("system", _RULES), Message("user", _ASKED)]
    one_step = [*asked, *_step("call_1")]
    two_steps = [*one_step, *_step("call_2")]
    next_turn = [
        *two_steps,
        Message("assistant", "At twelve.", _PAST_REASONING),
        Message("user", "And low tide?"),
    ]
    try:
        first, second, third, fourth = (
            builder.build(Conversation(messages, [_TOOL]))
            for messages in (asked, one_step, two_steps, next_turn)
        )
    except PromptError as error:
        return [f"not tried: {error.message}"]
    in_loop = _difference(first, second) or _difference(second, third)
    return [f"tool loop: {_extension(in_loop)}", f"new user turn: {_extension(_difference(third, fourth))}"]


def _step(call_id: str) -> list[Message]:
    call = ToolCall("tide", {"port": "Brest"}, call_id)
    return [Message("assistant", None, _PAST_REASONING, [call]), Message("tool", _RESULT, call_id=call_id)]


def _extension(difference: str | None) -> str:
    if difference:
        return f"doesn't extend the last prompt: {difference}"
    return "extends the last prompt"


def _difference(earlier: Prompt, later: Prompt) -> str | None:
    """Why the later prompt doesn't begin with the earlier one. None if it does."""
    shared = commonprefix([earlier.text, later.text])  # noqa: RUF071
    rewritten = earlier.text.removeprefix(shared)
    if not rewritten:
        return None
    if _ASKED not in rewritten and _RESULT not in rewritten:
        return f"only its ending {rewritten!r} differs in a past turn"
    for text, name in ((_DESCRIPTION, "the tools"), (_RULES, "the system message")):
        if text in rewritten and later.text.find(text) > later.text.find(_ASKED):
            return f"the template moves {name}"
    if later.text.count(_PAST_REASONING) < earlier.text.count(_PAST_REASONING):
        return "the template drops past reasoning"
    return f"the template rewrites it from {rewritten[:40]!r}"
