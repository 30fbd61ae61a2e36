"""Reads the items of a history into messages, from where the same conversation's last request left off."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from msgspec import Raw

from app.api.fields.content import ContentReader
from app.api.fields.turns import Turns
from app.api.fields.unsupported import RequestBody
from app.prompt import Message
from app.work import checkpoint

Item = TypeVar("Item")


@dataclass(slots=True)
class _Reading:
    """All that has been made of a history's first `count` items."""

    turns: Turns
    reader: ContentReader
    count: int

    def copy(self) -> "_Reading":
        return _Reading(self.turns.copy(), self.reader.copy(), self.count)


@dataclass(slots=True)
class KnownItems:
    """The first items of a history, as `resent.py` keeps them for the next request. Requests share them."""

    sent: list[Raw]
    validated: list[Any]
    marks: int
    """The brackets and commas in their JSON."""
    reading: _Reading | None = None
    """It may end before they do. It is only ever copied or replaced."""


class HistoryBody(RequestBody):
    """A request that has a history and tools. Each protocol gives them their types."""

    history_field: ClassVar[str] = "messages"

    tools: Any = None

    @cached_property
    def known_items(self) -> KnownItems | None:
        """Set by `resent.py`."""
        return None


def read_history(
    items: Sequence[Item],
    read_item: Callable[[Item, int, Turns, ContentReader], None],
    param: str,
    reader: ContentReader,
    known: KnownItems | None = None,
) -> list[Message]:
    """`read_item` takes an item and its position. `items` must begin with the `known` ones."""
    reading = _Reading(Turns(param), ContentReader(), 0)
    if known and known.reading:
        reading = known.reading.copy()
    for at in range(reading.count, len(items)):
        checkpoint()
        if known and at == len(known.validated):
            reading.count = at
            known.reading = reading.copy()
        read_item(items[at], at, reading.turns, reading.reader)
    reader.add(reading.reader, param)
    return reading.turns.finish()
