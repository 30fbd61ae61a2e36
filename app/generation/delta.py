"""The pieces in which a choice grows, and their fold. An unstreamed reply is the folded stream."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from logprobs import Entry, PackedEntries
from parsers import Kind, Outcome

# A string for each token would take twenty times the memory of its text.
_MAX_PARTS = 1024


class Delta(Struct, gc=False):
    """A piece of a choice's output. A CALL's text is the whole name; ARGUMENTS belong to the latest call.

    Each call ends with ARGUMENTS that have its `outcome`, unless the generation fails or is aborted first.
    The text is empty only in a delta that carries nothing but that outcome or logprob entries.
    """

    kind: Kind
    text: str
    call_index: int = 0
    call_id: str = ""
    entries: list[Entry] | None = None
    outcome: Outcome | None = None


@dataclass(slots=True)
class Block:
    """A run of reasoning, a run of content, or one call, whose text is its arguments."""

    kind: Kind
    name: str = ""
    call_id: str = ""
    # A call's place among the calls.
    call_index: int | None = None
    parts: list[str] = field(default_factory=list)
    entries: PackedEntries = field(default_factory=PackedEntries)
    # A call's. Until the call has ended it is CUT, which is what remains if the generation never gets there.
    outcome: Outcome | None = None

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def is_runnable(self) -> bool:
        """Whether it is a call that has ended whole or repaired."""
        return self.outcome is not None and self.outcome.is_runnable


def adds_to(delta: Delta, block: Block) -> bool:
    """Whether `delta` continues `block`."""
    if block.kind is Kind.CALL:
        return delta.kind is Kind.ARGUMENTS
    return delta.kind is block.kind


def block_begun_by(delta: Delta, latest: Block | None) -> Block | None:
    """The empty block that `delta` begins, if any. Streams and whole replies are both cut by this."""
    if delta.kind is Kind.CALL:
        return Block(Kind.CALL, delta.text, delta.call_id, delta.call_index, outcome=Outcome.CUT)
    if not delta.text or (latest and adds_to(delta, latest)):
        return None
    return Block(delta.kind)


# Where a transcript keeps logprob entries, if at all: in one list, or each with its block.
EntryPlace = Literal["in order", "by block"] | None


class Transcript:
    """All of one choice, in the order in which it was written."""

    def __init__(self, keeps_entries: EntryPlace = None) -> None:
        self._keeps_entries = keeps_entries
        self.blocks: list[Block] = []
        # Those that are kept in order, and for each the kind of its delta.
        self.entries = PackedEntries()
        self.entry_kinds: list[Kind] = []

    def extend(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            block = self.blocks[-1] if self.blocks else None
            if begun := block_begun_by(delta, block):
                block = begun
                self.blocks.append(block)
            if block and adds_to(delta, block):
                block.parts.append(delta.text)
                if len(block.parts) > _MAX_PARTS:
                    block.parts = [block.text]
                if delta.entries and self._keeps_entries == "by block":
                    block.entries += delta.entries
                if delta.outcome:
                    block.outcome = delta.outcome
            if delta.entries and self._keeps_entries == "in order":
                self.entries += delta.entries
                self.entry_kinds += [delta.kind] * len(delta.entries)

    def text(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind is kind)

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind is Kind.CALL]


def fallback_content(reasoning: str) -> str:
    """The last line of the reasoning, which a reply that has no answer is given."""
    return reasoning.rstrip().rpartition("\n")[2].strip()
