"""Choose the message from which two requests of one conversation are rendered again.

What comes before it must stay as it is. While the assistant only adds steps, that holds for all steps but the
last. An answer or a user message may change the whole turn that it ends, since many templates then drop the
turn's reasoning, so the seam goes back to where that turn began.
"""

from collections.abc import Sequence
from itertools import groupby

from app.prompt.messages import INSTRUCTION_ROLES, Message
from app.prompt.template.traits import Traits


def find_seam(old: Sequence[Message], new: Sequence[Message], last_shared: int, traits: Traits) -> int | None:
    """`last_shared` is the position of the assistant's last message in `old`. Up to it, `new` is the same."""
    seam = last_shared if _only_adds_steps(old, new, last_shared) else _start_of_turn(old, new, last_shared)
    if seam is None or not (_results_follow_calls(old[seam:]) and _results_follow_calls(new[seam:])):
        return None
    # For such a template, a call's id depends on those of all earlier calls.
    if traits.arguments and not traits.reused_ids and not (_has_unique_ids(old) and _has_unique_ids(new)):
        return None
    return seam


def _only_adds_steps(old: Sequence[Message], new: Sequence[Message], start: int) -> bool:
    """Whether there are only steps from `start` on, and another step and a question before it."""
    for message in (*old[start:], *new[start:]):
        if message.role == "user" or (message.role == "assistant" and not message.tool_calls):
            return False
    earlier = (old[at] for at in reversed(range(start)) if old[at].role not in INSTRUCTION_ROLES)
    runs = groupby(earlier, key=lambda message: message.role)
    roles = (role for role, _ in runs)
    return next(roles, None) == "tool" and next(roles, None) == "assistant" and "user" in roles


def _start_of_turn(old: Sequence[Message], new: Sequence[Message], last_shared: int) -> int | None:
    """The last user message that directly follows an answer, in both."""
    for at in reversed(range(1, min(last_shared + 2, len(old), len(new)))):
        before = old[at - 1]
        if before.role == "assistant" and not before.tool_calls and old[at].role == new[at].role == "user":
            return at
    return None


def _results_follow_calls(messages: Sequence[Message]) -> bool:
    """A result for any other call is labelled with what the earlier history says of it."""
    ids: set[str | None] = set()
    for message in messages:
        if message.role == "assistant":
            ids = {call.id for call in message.tool_calls}
        if message.call_id and message.call_id not in ids:
            return False
    return True


def _has_unique_ids(messages: Sequence[Message]) -> bool:
    ids = [call.id for message in messages for call in message.tool_calls]
    return all(ids) and len(set(ids)) == len(ids)
