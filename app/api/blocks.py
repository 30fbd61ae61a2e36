"""The stream of a protocol whose reply is a list of blocks of reasoning, text and calls."""

from abc import abstractmethod

from app.api.encoder import Encoder
from app.generation.choice import Choice
from app.generation.delta import Block, Delta
from app.generation.generation import Generation
from logprobs import Entry
from parsers import Kind


class BlockEncoder(Encoder):
    """Cuts the deltas of a single choice into blocks, at the same places as `Transcript`."""

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        (self.choice,) = generation.choices
        self.begun = False
        # The kind of delta that adds to the open block.
        self._growing: Kind | None = None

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
    def close_block(self, cut: bool) -> bytes:
        """`cut` says that the token limit ended it."""

    @property
    def truncated(self) -> bool:
        return self.choice.finish_reason == "length"

    def step(self, choice: Choice, deltas: list[Delta]) -> bytes:
        if len(deltas) == 1 and (delta := deltas[0]).kind is self._growing and choice.finish_reason is None:
            return self.grow_block(delta.text, delta.entries)
        frames = [] if self.begun else [self.opening()]
        self.begun = True
        for delta in deltas:
            if delta.kind is Kind.CALL:
                frames += self._turn_to(Block(Kind.CALL, delta.text, delta.call_id))
                continue
            if delta.text and delta.kind is not self._growing:
                frames += self._turn_to(Block(delta.kind))
            if delta.kind is self._growing:
                frames.append(self.grow_block(delta.text, delta.entries))
        if choice.finish_reason and self._growing is not None:
            frames.append(self.close_block(self.truncated))
        return b"".join(frames)

    def _turn_to(self, block: Block) -> tuple[bytes, bytes]:
        closed = b"" if self._growing is None else self.close_block(cut=False)
        self._growing = Kind.ARGUMENTS if block.kind is Kind.CALL else block.kind
        return closed, self.open_block(block)
