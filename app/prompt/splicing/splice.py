"""Find how a prompt's end changes when its conversation goes on, without rendering the whole of it.

A template is a program over all the messages, so it can't be asked for a few of them. But it can be given a
short conversation that ends in the same way:

    the real one:   instructions, ...a long history...,   seam | the latest messages
    the short one:  instructions, a stand-in with a MARK, seam | the latest messages

The short one is rendered twice: with the latest messages of the earlier request, and with those of the new
one. What follows the mark is the old ending and the new ending. One replaces the other if all of this holds:

- The earlier prompt does end with the old ending. If not, the history has a part in how the end is written,
  as with a template that numbers its calls.
- What precedes the mark is the same in both. The stand-in has reasoning, text and a call, as the history may
  have. So if the new messages change those, as when a template drops past reasoning, it shows there.
- The new ending doesn't list the tools, most of which the short conversation leaves out.

These checks would miss a template on which the history has an effect only in the new ending, or only far from
the end. `probe.py` looks for both at start-up. In any doubt the whole conversation is rendered.

Fast path: this saves 29% of the CPU time of an agent's turn.
"""

import secrets
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from app.prompt.messages import INSTRUCTION_ROLES, Conversation, Message, Tool, ToolCall, count_calls
from app.prompt.tail import with_suffix
from app.prompt.template.renderer import Rendering

# Random, so that no client can type it.
_MARK = f"S{secrets.token_hex(10)}"
_TOOL = Tool(f"moor_{secrets.token_hex(10)}", "Moors.", {"type": "object", "properties": {}})
_STEP = (
    Message("assistant", "berth", "zarf", [ToolCall(_TOOL.name, {}, _TOOL.name)]),
    Message("tool", "jetty", call_id=_TOOL.name),
)

# Renders a conversation as if this many calls had come before it. None: the template refuses it as it is.
Render = Callable[[Conversation, int], Rendering | None]


class Rendered(NamedTuple):
    """A conversation with its prompt's text, which is still masked."""

    conversation: Conversation
    text: str
    calls: int


class Splice(NamedTuple):
    rendered: Rendered
    old_ending: str
    new_ending: str
    tail: str | None


def splice(earlier: Rendered, conversation: Conversation, seam: int, render: Render) -> Splice | None:
    """The two conversations differ only in their messages from `seam` on, which `find_seam` has chosen."""
    old_messages, new_messages = earlier.conversation.messages[seam:], conversation.messages[seam:]
    calls_before = earlier.calls - count_calls(old_messages)
    opening = _short_opening(conversation.messages, seam, has_calls=calls_before > 0)
    tools = _short_tools(conversation.tools, [*opening, *old_messages, *new_messages])

    def render_short(messages: Sequence[Message]) -> Rendering | None:
        short = replace(conversation, messages=[*opening, *messages], tools=tools)
        return render(short, calls_before - count_calls(opening))

    old = render_short(old_messages)
    if old is None:
        return None
    head, mark, old_ending = old.text.partition(_MARK)
    if not mark or not earlier.text.endswith(old_ending):
        return None
    new = render_short(new_messages)
    if new is None:
        return None
    new_head, mark, new_ending = new.text.partition(_MARK)
    if not mark or new_head != head or _MARK in new_ending or _TOOL.name in new_ending:
        return None
    text = earlier.text.removesuffix(old_ending) + new_ending
    rendered = Rendered(conversation, text, calls_before + count_calls(new_messages))
    return Splice(rendered, old_ending, new_ending, new.tail)


def _short_tools(tools: Sequence[Tool], messages: Sequence[Message]) -> list[Tool]:
    """A template may look up the tool of a call. One stand-in takes the place of all the other tools."""
    if not tools:
        return []
    called = {call.name for message in messages for call in message.tool_calls}
    return [_TOOL, *(tool for tool in tools if tool.name in called)]


def _short_opening(messages: Sequence[Message], seam: int, *, has_calls: bool) -> list[Message]:
    """The real instructions, and a stand-in for the rest that ends as the real one does."""
    opening = list(takewhile(lambda message: message.role in INSTRUCTION_ROLES, messages))
    if messages[seam].role == "user":
        step = _STEP if has_calls else ()
        return [*opening, Message("user", "quoin"), *step, Message("assistant", _MARK, "zarf")]
    # Some templates write a step's text after its results, so the step before the seam is the real one.
    question, step_start, result = (_last(role, messages, seam) for role in ("user", "assistant", "tool"))
    marked = with_suffix(messages[result], _MARK)
    last_step = [*messages[step_start:result], marked, *messages[result + 1 : seam]]
    return [*opening, messages[question], *_STEP, *last_step]


def _last(role: str, messages: Sequence[Message], before: int) -> int:
    return next(at for at in reversed(range(before)) if messages[at].role == role)
