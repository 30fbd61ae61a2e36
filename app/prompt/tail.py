"""Find a prompt's tail: what it has already written of the assistant's turn.

The parser must know whether the reply starts inside a reasoning block, and only the prompt can say: one
template ends with `<think>`, another with an empty block, a third with neither. But the end of the prompt
can't simply be searched for tags, since a user may have typed one. The parser is given only the text that
follows the history, and that is found in one of two ways.

Most templates end with `if add_generation_prompt`. `ChatTemplate` makes them print a mark there, and a probe
confirms that the tail follows it. For the others, this module renders the history again with a random word
after the last thing that the client wrote. What follows the word is the template's own text. The word may
change how the template goes on, so only as much of that text counts as the real prompt also ends with.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from app.prompt.messages import INSTRUCTION_ROLES, Message, TextPart

_HISTORY_END = f"H{secrets.token_hex(10)}"
_KEPT_END = 2**16

RenderHistory = Callable[[list[Message]], str]


def find_tail(text: str, messages: list[Message], render: RenderHistory) -> str:
    """`text` is what `render` gave for `messages`."""
    # Fast path: the last exchange is enough for most templates. Not rendering the rest again
    # halves the time for an agent's history (over 5 ms less with Mistral Medium 3.5's template).
    # A template may refuse the shorter history in any way.
    with suppress(Exception):
        after = _after_history(_last_exchange(messages), render)
        if after is not None and text.endswith(after):
            return after
    return tail_after(text, messages, render)


def tail_after(text: str, history: list[Message], render: RenderHistory) -> str:
    """The end of `text` that `render` writes after all of `history`."""
    return _shared_ending(text, _after_history(history, render) or "")


def with_suffix(message: Message, suffix: str) -> Message:
    if isinstance(message.content, list):
        *earlier, last = message.content
        return replace(message, content=[*earlier, TextPart(last.text + suffix)])
    return replace(message, content=(message.content or "") + suffix)


def _after_history(messages: list[Message], render: RenderHistory) -> str | None:
    """None if the template leaves out the word."""
    messages = [_shortened(message) for message in messages]
    if messages and messages[-1].role in ("user", "tool"):
        marked = [*messages[:-1], with_suffix(messages[-1], _HISTORY_END)]
    else:
        marked = [*messages, Message("user", _HISTORY_END)]
    _, found, after = render(marked).rpartition(_HISTORY_END)
    return after if found else None


def _shortened(message: Message) -> Message:
    """Only what follows the history matters, and each copy of a long text takes memory."""

    def short(text: str) -> str:
        return text if len(text) <= 2 * _KEPT_END else text[:_KEPT_END] + text[-_KEPT_END:]

    if isinstance(message.content, list):
        return replace(message, content=[TextPart(short(part.text)) for part in message.content])
    if message.content and len(message.content) > 2 * _KEPT_END:
        return replace(message, content=short(message.content))
    return message


def _last_exchange(messages: list[Message]) -> list[Message]:
    """The system message, the last question, and the last step taken since."""
    last_positions = {message.role: position for position, message in enumerate(messages)}
    question = last_positions.get("user", 0)
    step = max(question + 1, last_positions.get("assistant", 0))
    exchange = [messages[question], *messages[step:]]
    if question > 0 and messages[0].role in INSTRUCTION_ROLES:
        return [messages[0], *exchange]
    return exchange


def _shared_ending(first: str, second: str) -> str:
    """The longest text that both end with. A continued message can be long, so its size is bisected."""
    shortest, longest = 0, len(second)
    while shortest < longest:
        size = (shortest + longest + 1) // 2
        if first.endswith(second[-size:]):
            shortest = size
        else:
            longest = size - 1
    return first[len(first) - shortest :]
