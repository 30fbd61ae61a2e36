"""The stream of a protocol whose reply is a list of blocks of reasoning, text and calls."""

from abc import abstractmethod

from app.api.replies.encoder import Encoder
from app.generation.choice import Choice
from app.generation.delta import Block, Delta, Transcript, adds_to, block_begun_by
from app.generation.view import GenerationView
from logprobs import Entry


class BlockEncoder(Encoder):
    """Cuts the deltas of a single choice into the blocks that `Transcript` would fold them into."""

    def __init__(self, generation: GenerationView) -> None:
        super().__init__(generation)
        (self.choice,) = generation.choices
        self.begun = False
        self._block: Block | None = None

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
    def close_block(self, *, cut: bool) -> bytes:
        """`cut` says that the token limit ended it."""

    @property
    def truncated(self) -> bool:
        return self.choice.finish_reason == "length"

    def verdict(self, block: Block) -> dict[str, str]:
        """The key that a finished block carries if it doesn't fit its schema."""
        error = self.choice.schema_error_in(block)
        return {"schema_error": error} if error else {}

    def is_cut(self, block: Block, transcript: Transcript) -> bool:
        return self.truncated and block is transcript.blocks[-1]

    def step(self, choice: Choice, deltas: list[Delta]) -> bytes:
        frames = []
        if not self.begun:
            self.begun = True
            frames.append(self.opening())
        for delta in deltas:
            if block := block_begun_by(delta, self._block):
                if self._block:
                    frames.append(self.close_block(cut=False))
                self._block = block
                frames.append(self.open_block(block))
            if self._block and adds_to(delta, self._block):
                frames.append(self.grow_block(delta.text, delta.entries))
        if choice.finish_reason and self._block:
            frames.append(self.close_block(cut=self.truncated))
        return b"".join(frames)
