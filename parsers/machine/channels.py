"""Reasoning and content, less the newlines that frame them."""

from parsers.events import Event, Kind


def unless_newline_last(text: str) -> str | None:
    if text.endswith("\n"):
        return None
    return text


class Channels:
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
        self.newlines.clear()
