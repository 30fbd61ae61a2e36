"""A bounded cache from stretches of text to their token ids."""

import sys
from collections.abc import Sequence
from threading import Lock

# As the bytes of an `array("i")`.
Ids = bytes
_ENTRY_OVERHEAD = 100


class IdCache:
    """Two generations: a hit in the old one moves to the young one, and a full young one replaces the old.

    That drops what has gone unused, as an LRU would, while a hit costs one dictionary lookup and no lock.
    """

    def __init__(self, max_bytes: int) -> None:
        self._generation_bytes = max_bytes // 2
        self._young: dict[str, Ids] = {}
        self._old: dict[str, Ids] = {}
        self._young_bytes = 0
        self._lock = Lock()

    def get_all(self, texts: Sequence[str]) -> list[Ids | None]:
        found = list(map(self._young.get, texts))
        if self._old and None in found:
            for position, text in enumerate(texts):
                if found[position] is None and (ids := self._old.get(text)) is not None:
                    found[position] = ids
                    self.put(text, ids)
        return found

    def put(self, text: str, ids: Ids) -> None:
        size = sys.getsizeof(text) + sys.getsizeof(ids) + _ENTRY_OVERHEAD
        # One huge text must not push out every conversation.
        if size > self._generation_bytes // 8:
            return
        with self._lock:
            if self._young_bytes + size > self._generation_bytes:
                self._old, self._young, self._young_bytes = self._young, {}, 0
            self._young[text] = ids
            self._young_bytes += size
