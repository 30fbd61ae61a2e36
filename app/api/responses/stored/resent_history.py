"""A history that its client sends whole with every turn, on its way into the store.

Each item needs its JSON and its digest, if only to find that the store has it already. So the history is cut
into runs of a fixed length, and what was made of a run is kept for the next turn. A run is known by its JSON
and by the digest before it, which covers the owner and all earlier items. Nothing here says what the store
holds, so nothing goes out of date.

Fast path: this saves 8% of the CPU time of an agent's stored turn.
"""

from collections.abc import Sequence
from sys import getsizeof
from typing import NamedTuple

from msgspec import json

from app.api.responses.history import InputItem
from app.api.responses.stored_items import as_stored
from app.cache import SizedCache
from app.store.records import ITEM_MEMORY, ResponseInput, StoredContext, StoredItem, digests_after

CACHE_BYTES = 32 * 2**20
_RUN_ITEMS = 16


class _Run(NamedTuple):
    items: list[StoredItem]
    digests: list[str]
    ids: set[str]


_runs = SizedCache[_Run](CACHE_BYTES, largest_share=1 / 4)


def whole_history(owner: str, given: Sequence[InputItem]) -> ResponseInput:
    """For a request that refers to nothing in the store."""
    items: list[StoredItem] = []
    digests: list[str] = []
    taken: set[str] = set()
    before = owner
    for end in range(_RUN_ITEMS, len(given) + 1, _RUN_ITEMS):
        run = _run(before, given[end - _RUN_ITEMS : end], taken)
        items += run.items
        digests += run.digests
        taken |= run.ids
        before = digests[-1]
    items += [as_stored(item, taken) for item in given[len(items) :]]
    return ResponseInput(StoredContext(), items, None, digests)


def _run(before: str, given: Sequence[InputItem], taken: set[str]) -> _Run:
    text = json.encode(given)
    run = _runs.get((before, text))
    if run is None:
        items = [as_stored(item, taken) for item in given]
        run = _Run(items, digests_after(before, items), {item.id for item in items})
        size = len(text) + sum(getsizeof(item.json) + ITEM_MEMORY for item in items)
        _runs.put((before, text), run, size)
    return run
