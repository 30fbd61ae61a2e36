"""What a protocol supplies to write a generation, streamed or whole."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import Raw, json

from app.errors import ApiError
from app.generation.choice import Choice
from app.generation.delta import Block, Delta, EntryPlace, Transcript, adds_to, block_begun_by
from app.generation.view import GenerationView
from logprobs import Entry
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


class BlockEncoder(Encoder):
    """Cuts the deltas of a single choice into the blocks that `Transcript` would fold them into."""

    entry_place: EntryPlace = "by block"

    def __init__(self, generation: GenerationView) -> None:
        super().__init__(generation)
        (self.choice,) = generation.choices
        self.begun = False
        # The latest block. A call stays here after its outcome has closed it.
        self._block: Block | None = None
        self._is_open = False

    @abstractmethod
    def opening(self) -> bytes:
        """Before the first block."""

    @abstractmethod
    def open_block(self, block: Block) -> bytes:
        """`block` has no text yet."""

    @abstractmethod
    def grow_block(self, text: str, entries: list[Entry] | None) -> bytes:
        """Runs for every token."""

    @abstractmethod
    def close_block(self, *, is_last: bool) -> bytes:
        """A call is closed at its outcome, and any other block by the next one or, if `is_last`, the end."""

    def verdict(self, block: Block) -> dict[str, str]:
        """The keys that a finished block carries if it isn't whole, or doesn't fit its schema."""
        keys = outcome_mark(block.outcome)
        if error := self.choice.schema_error_in(block):
            keys["schema_error"] = error
        return keys

    def step(self, choice: Choice, deltas: list[Delta]) -> bytes:
        frames = []
        if not self.begun:
            self.begun = True
            frames.append(self.opening())
        for delta in deltas:
            if block := block_begun_by(delta, self._block):
                frames.append(self._close(is_last=False))
                self._block, self._is_open = block, True
                frames.append(self.open_block(block))
            if self._block and self._is_open and adds_to(delta, self._block):
                frames.append(self.grow_block(delta.text, delta.entries))
                if delta.outcome:
                    self._block.outcome = delta.outcome
                    frames.append(self._close(is_last=False))
        if choice.finish_reason:
            frames.append(self._close(is_last=True))
        return b"".join(frames)

    def _close(self, *, is_last: bool) -> bytes:
        was_open, self._is_open = self._is_open, False
        return self.close_block(is_last=is_last) if was_open else b""


# msgspec copies a `Raw` into its output as it is. JSON never holds this byte, so no client can forge it.
HOLE = Raw(b"\0")


class FrameTemplate:
    """Most of a token's frame is the same as the last token's: ids, the model's name, the keys.

    So an encoder writes the frame once in its ordinary way, with `HOLE` in place of each value that
    changes, and `fill` puts values into the holes. This saves 18% of a chat token's CPU time.
    """

    __slots__ = ("_pieces",)

    def __init__(self, frame: bytes) -> None:
        self._pieces = tuple(frame.split(bytes(HOLE)))

    def fill(self, value: Any) -> bytes:
        before, after = self._pieces
        return b"".join((before, encode(value), after))

    def fill_two(self, first: Any, second: Any) -> bytes:
        """For a frame with two holes, in the order in which they stand."""
        before, between, after = self._pieces
        return b"".join((before, encode(first), between, encode(second), after))
