"""The pieces in which a choice grows, and their fold. An unstreamed reply is the folded stream."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from logprobs import Entry
from parsers import Kind


class Delta(Struct, gc=False):
    """More of a choice. A CALL's text is the whole name; ARGUMENTS belong to the latest call.

    The text is empty only in a delta that carries nothing but logprob entries.
    """

    kind: Kind
    text: str
    call_index: int = 0
    call_id: str = ""
    entries: list[Entry] | None = None


@dataclass(slots=True)
class Block:
    """A run of reasoning, a run of content, or one call, whose text is its arguments."""

    kind: Kind
    name: str = ""
    call_id: str = ""
    parts: list[str] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Transcript:
    """All of one choice, in the order in which it was written."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.token_ids: list[int] = []
        # Every entry in order, with the kind of its delta.
        self.entries: list[tuple[Kind, Entry]] = []

    def extend(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            if delta.kind is Kind.CALL:
                self.blocks.append(Block(Kind.CALL, delta.text, delta.call_id))
            elif delta.text:
                self._block_for(delta.kind).parts.append(delta.text)
            if delta.entries:
                self.entries += [(delta.kind, entry) for entry in delta.entries]
                if self.blocks and self.blocks[-1].kind is delta.kind:
                    self.blocks[-1].entries += delta.entries

    def text(self, kind: Kind) -> str:
        return "".join(part for block in self.blocks if block.kind is kind for part in block.parts)

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind is Kind.CALL]

    def _block_for(self, kind: Kind) -> Block:
        if kind is Kind.ARGUMENTS:
            return next(block for block in reversed(self.blocks) if block.kind is Kind.CALL)
        if not self.blocks or self.blocks[-1].kind is not kind:
            self.blocks.append(Block(kind))
        return self.blocks[-1]
