"""What a parser reports."""

from collections.abc import Iterable
from enum import Enum, IntEnum

import msgspec


class Kind(IntEnum):
    REASONING = 0
    CONTENT = 1
    CALL = 2
    ARGUMENTS = 3


class Start(Enum):
    """The reasoning block as the prompt left it."""

    OPEN = "open"
    CLOSED = "closed"
    UNDECIDED = "undecided"


class Event(msgspec.Struct, gc=False):
    """What the span `[start, end)` of the raw output became.

    Reasoning and content are the span's own text. A call's text is its name. Arguments are JSON to
    append to the latest call, and may be empty, since the spans of a call's events tile its body.
    """

    kind: Kind
    text: str
    start: int
    end: int
    call_id: str | None = None


class ToolCall(msgspec.Struct):
    """A call, or with no name the continuation of one that an earlier delta began."""

    name: str | None
    arguments: str = ""
    id: str | None = None


class Parsed(msgspec.Struct):
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = []


def fold(events: Iterable[Event]) -> Parsed:
    reasoning: list[str] = []
    content: list[str] = []
    calls: list[tuple[str | None, str | None, list[str]]] = []
    for event in events:
        if event.kind is Kind.CALL:
            calls.append((event.text, event.call_id, []))
        elif event.kind is Kind.REASONING:
            reasoning.append(event.text)
        elif event.kind is Kind.CONTENT:
            content.append(event.text)
        elif calls:
            calls[-1][2].append(event.text)
        elif event.text:
            calls.append((None, None, [event.text]))
    whole = [ToolCall(name, "".join(parts), call_id) for name, call_id, parts in calls]
    return Parsed("".join(reasoning), "".join(content), whole)
