"""A cache that is bounded by the size of its entries, for all threads."""

from collections.abc import Hashable, Iterable
from operator import itemgetter
from threading import Lock
from typing import Generic, TypeVar

from cachetools import LRUCache

from app.json_types import count_marks

Value = TypeVar("Value")

_BYTES_PER_BYTE = 3
_BYTES_PER_MARK = 100


def decoded_size(data: bytes, marks: int | None = None) -> int:
    """About the memory that this JSON takes once it is decoded, checked and kept beside its bytes."""
    if marks is None:
        marks = count_marks(data)
    return len(data) * _BYTES_PER_BYTE + marks * _BYTES_PER_MARK


class SizedCache(Generic[Value]):
    """Drops what has gone unused for longest.

    An entry may take `largest_share` of the whole, so that one huge request can't push out all the others.
    """

    def __init__(self, capacity: int, largest_share: float = 1) -> None:
        self._entries = LRUCache[Hashable, tuple[Value, int]](capacity, getsizeof=itemgetter(1))
        self._largest = capacity * largest_share
        self._lock = Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            entry = self._entries.get(key)
        return entry[0] if entry else None

    def get_all(self, keys: Iterable[Hashable]) -> list[Value | None]:
        """As `get` for each, in half the time."""
        values: list[Value | None] = []
        look_up = self._entries.__getitem__
        with self._lock:
            for key in keys:
                try:
                    values.append(look_up(key)[0])
                except KeyError:
                    values.append(None)
        return values

    def put(self, key: Hashable, value: Value, size: int, *, replaces: Hashable = None) -> None:
        """`replaces` is the key of an entry that the new one makes useless."""
        if size > self._largest:
            return
        with self._lock:
            if replaces in self._entries:
                del self._entries[replaces]
            self._entries[key] = (value, size)
