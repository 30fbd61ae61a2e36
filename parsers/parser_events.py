"""What a parser reports: its events, and what they add up to."""

from collections.abc import Iterable
from enum import Enum, IntEnum

import msgspec


class Kind(IntEnum):
    """What an event holds. `CALL` begins a call, and `ARGUMENTS` continues it."""

    REASONING = 0
    CONTENT = 1
    CALL = 2
    ARGUMENTS = 3


class Outcome(Enum):
    """How a call ended. Only a whole or a repaired one may be run."""

    WHOLE = "whole"
    # The model wrote it wrongly, and there is one way to read it.
    REPAIRED = "repaired"
    # A limit ended the output inside its arguments.
    CUT = "cut"
    # The model wrote it wrongly, and what it meant is in doubt.
    BROKEN = "broken"

    @property
    def is_runnable(self) -> bool:
        return self in (Outcome.WHOLE, Outcome.REPAIRED)


class Start(Enum):
    """How the prompt left the reasoning block: open, closed, or for the model to open."""

    OPEN = "open"
    CLOSED = "closed"
    UNDECIDED = "undecided"


class Event(msgspec.Struct, gc=False):
    """What the span `[start, end)` of the raw output became.

    Reasoning and content are the span's own text. A call's text is its name. Arguments are JSON to
    append to the latest call, and may be empty, since the spans of a call's events tile its body.
    The last of them has the call's `outcome`. Joined, a runnable call's arguments are a JSON object, and any
    other's are the start of one.
    """

    kind: Kind
    text: str
    start: int
    end: int
    call_id: str | None = None
    outcome: Outcome | None = None


class ToolCall(msgspec.Struct):
    """A call, or with no name the continuation of one that an earlier delta began."""

    name: str | None
    arguments: str = ""
    id: str | None = None
    # None until the call has ended.
    outcome: Outcome | None = None


class Parsed(msgspec.Struct):
    """The reasoning, content and calls of an output, or of a part of one."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = []


def fold(events: Iterable[Event]) -> Parsed:
    """Join events into what they add up to."""
    reasoning: list[str] = []
    content: list[str] = []
    calls: list[tuple[ToolCall, list[str]]] = []
    for event in events:
        if event.kind is Kind.CALL:
            calls.append((ToolCall(event.text, id=event.call_id), []))
        elif event.kind is Kind.REASONING:
            reasoning.append(event.text)
        elif event.kind is Kind.CONTENT:
            content.append(event.text)
        elif event.text or event.outcome:
            if not calls:
                calls.append((ToolCall(None), []))
            call, parts = calls[-1]
            parts.append(event.text)
            call.outcome = event.outcome
    for call, parts in calls:
        call.arguments = "".join(parts)
    return Parsed("".join(reasoning), "".join(content), [call for call, _ in calls])


def unless_newline_last(text: str) -> str | None:
    """The shortcut for reasoning: a token's text, unless it ends in a newline, which may be framing."""
    if text.endswith("\n"):
        return None
    return text


class Channels:
    """Collects the machine's events, and drops the newlines that frame reasoning and content."""

    def __init__(self, *, trims_content: bool, trims_reasoning: bool) -> None:
        self.events: list[Event] = []
        # Until a channel has text, newlines are framing.
        self.trims_content = trims_content
        self.trims_reasoning = trims_reasoning
        self.has_content = False
        # Newlines that are framing if the reasoning ends after them.
        self.newlines: list[Event] = []

    def content(self, text: str, start: int) -> None:
        end = start + len(text)
        if self.trims_content:
            text = text.lstrip("\n")
        if text:
            self.trims_content = False
            self.has_content = True
            self.events.append(Event(Kind.CONTENT, text, end - len(text), end))

    def reasoning(self, text: str, start: int) -> None:
        end = start + len(text)
        if self.trims_reasoning:
            text = text.lstrip("\n")
            start = end - len(text)
        if body := text.rstrip("\n"):
            self.trims_reasoning = False
            self.events += self.newlines
            self.newlines.clear()
            self.events.append(Event(Kind.REASONING, body, start, start + len(body)))
        if len(body) < len(text):
            self.newlines.append(Event(Kind.REASONING, text[len(body) :], start + len(body), end))

    def end_reasoning(self) -> None:
        """Drop the newlines that are held, since the reasoning ends after them."""
        self.newlines.clear()
