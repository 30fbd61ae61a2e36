"""LRU caches that are bounded in bytes, and the one memory budget that a front-end's caches share.

Whatever a front-end keeps only to save work on a later request goes into a `SharedCache`, so that
--max-cache-bytes bounds it. Only media tensors have their own bound, vLLM's --mm-processor-cache-gb.
"""

from collections.abc import Hashable, Iterable
from operator import itemgetter
from threading import Lock
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from app.json_types import count_marks

Value = TypeVar("Value")

DEFAULT_CACHE_BYTES = 320 * 2**20
_BYTES_PER_BYTE = 3
_BYTES_PER_MARK = 100


class SizedCache(Generic[Value]):
    """An LRU cache with a capacity in bytes, for all threads."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries = LRUCache[Hashable, tuple[Value, int]](capacity, getsizeof=itemgetter(1))
        self._lock = Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            entry = self._entries.get(key)
        return entry[0] if entry else None

    def get_all(self, keys: Iterable[Hashable]) -> list[Value | None]:
        """Give what `get` gives for each key, in half the time."""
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
        """Keep a value if it can fit. `replaces` is the key of an entry that the new one makes useless."""
        entries = self._entries
        # A large entry may evict thousands of small ones, so the lock is released after each.
        while size <= self.capacity:
            with self._lock:
                entries.pop(replaces, None)
                entries.pop(key, None)
                if entries.currsize + size <= self.capacity:
                    entries[key] = (value, size)
                    return
                entries.popitem()


_shared = SizedCache[Any](DEFAULT_CACHE_BYTES)


def set_cache_budget(max_bytes: int) -> None:
    """Set the memory that all of this process's `SharedCache`s have together. 0 keeps nothing."""
    global _shared
    if max_bytes != _shared.capacity:
        _shared = SizedCache(max_bytes)


class SharedCache(Generic[Value]):
    """A view of the one LRU cache that --max-cache-bytes bounds. No other view sees its entries.

    An entry may take `max_share` of the budget, so that one huge request can't push out all the others.
    """

    def __init__(self, max_share: float = 1 / 10) -> None:
        self._namespace = object()
        self._max_share = max_share

    @property
    def max_entry_bytes(self) -> float:
        return _shared.capacity * self._max_share

    def get(self, key: Hashable) -> Value | None:
        return _shared.get((self._namespace, key))

    def get_all(self, keys: Iterable[Hashable]) -> list[Value | None]:
        return _shared.get_all([(self._namespace, key) for key in keys])

    def put(self, key: Hashable, value: Value, size: int, *, replaces: Hashable = None) -> None:
        if size <= self.max_entry_bytes:
            _shared.put((self._namespace, key), value, size, replaces=(self._namespace, replaces))


def decoded_size(data: bytes, marks: int | None = None) -> int:
    """About the memory that this JSON takes once it is decoded, checked and kept beside its bytes."""
    if marks is None:
        marks = count_marks(data)
    return len(data) * _BYTES_PER_BYTE + marks * _BYTES_PER_MARK
