"""What a protocol supplies to write a generation, streamed or whole."""

from abc import ABC, abstractmethod
from typing import Any

from msgspec import json

from app.errors import Refusal
from app.generation.choice import Choice
from app.generation.delta import Delta, Transcript
from app.generation.generation import Generation

encode = json.Encoder().encode


def sse(data: Any, event: str | None = None) -> bytes:
    frame = b"data: %b\n\n" % encode(data)
    return frame if event is None else b"event: %b\n%b" % (event.encode(), frame)


class Encoder(ABC):
    """The stream's methods return whole SSE frames, or b"" when there is nothing to say."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    @abstractmethod
    def step(self, choice: Choice, deltas: list[Delta]) -> bytes:
        """One engine step of a choice, perhaps with no deltas. On its last, `choice.finish_reason` is set."""

    @abstractmethod
    def closing(self) -> bytes:
        """After every choice has finished."""

    @abstractmethod
    def failure(self, refusal: Refusal) -> bytes:
        """In place of whatever was still to come."""

    @abstractmethod
    def whole(self, transcripts: list[Transcript]) -> Any:
        """The unstreamed reply, for msgspec to encode. There is a transcript for each choice."""
