"""What a protocol supplies to write a generation, streamed or whole."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import json

from app.errors import ApiError
from app.generation.choice import Choice
from app.generation.delta import Delta, EntryPlace, Transcript
from app.generation.view import GenerationView
from parsers import Outcome


class LongList:
    """A JSON list that is made as it is encoded. `write` makes its members from any run of `members`."""

    def __init__(self, members: Iterable[Any], write: Callable[[list[Any]], list[Any]] = list) -> None:
        self.members = members
        self.write = write


def _as_list(value: Any) -> list[Any]:
    """For a `LongList`, or an array of Python's or numpy's."""
    return value.write(list(value.members)) if isinstance(value, LongList) else value.tolist()


encode = json.Encoder(enc_hook=_as_list).encode


def sse(data: Any, event: str | None = None) -> bytes:
    """One server-sent event, which is what this project calls a frame."""
    frame = b"data: %b\n\n" % encode(data)
    if event is None:
        return frame
    return b"event: %b\n%b" % (event.encode(), frame)


def outcome_mark(outcome: Outcome | None) -> dict[str, str]:
    """The key that a call carries in every protocol, unless it is whole."""
    return {} if outcome is None or outcome is Outcome.WHOLE else {"outcome": outcome.value}


class Encoder(ABC):
    """The methods for a stream return whole frames, or b"" when there is nothing to say."""

    # Where `whole` looks for logprob entries.
    entry_place: EntryPlace = "in order"

    def __init__(self, generation: GenerationView) -> None:
        self.generation = generation
        # The `id` that the client sees. Each protocol puts its prefix before it.
        self.reply_id = generation.id

    @abstractmethod
    def step(self, choice: Choice, deltas: list[Delta]) -> bytes:
        """One engine step of a choice, perhaps with no deltas. On its last, `choice.finish_reason` is set."""

    @abstractmethod
    def closing(self) -> bytes:
        """After every choice has finished."""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """In place of whatever was still to come."""

    def last_frames(self, error: ApiError | None) -> bytes:
        """End the stream. Ask `long_ending` first."""
        return self.failure(error) if error else self.closing()

    def long_ending(self, error: ApiError | None) -> Iterator[bytes] | None:
        """In place of `last_frames`, if those are too long to make at once: their bytes, in pieces."""
        return None

    @abstractmethod
    def whole(self, transcripts: list[Transcript]) -> Any:
        """The unstreamed reply, for msgspec to encode. There is a transcript for each choice."""
