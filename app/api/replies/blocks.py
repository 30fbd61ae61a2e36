"""The stream of a protocol whose reply is a list of blocks of reasoning, text and calls."""

from abc import abstractmethod

from app.api.replies.encoder import Encoder, outcome_mark
from app.generation.choice import Choice
from app.generation.delta import Block, Delta, EntryPlace, adds_to, block_begun_by
from app.generation.view import GenerationView
from logprobs import Entry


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
