"""Find the items of a request that its previous response or its conversation has already.

Some clients name a stored history and send part of it again. An id alone doesn't show that, since a client
may give one id to different items. Nor does content alone, since a user may say "Go on." twice. So an item
is a duplicate if it makes the same prompt as a stored one, and also one of these holds:

- it has that item's id;
- it is a call that still waits for its output, or the output that its call has already;
- it comes before such a duplicate, in the request as in the history;
- the request begins with the whole history, answers included.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache

from msgspec import json

from app.api.fields.content import ContentReader
from app.api.fields.turns import Turns
from app.api.fields.values import first_string
from app.api.responses.history import InputItem, read_item, type_of
from app.prompt import MediaPart, Message, text_of
from app.store.records import StoredItem

_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


def duplicates_in(items: Sequence[InputItem], earlier: Sequence[StoredItem]) -> set[int]:
    """The positions of the `items` that repeat one of `earlier`."""
    if not earlier:
        return set()
    finder = _Finder(items, earlier)
    named = finder.named()
    return {*named, *finder.before(named), *finder.whole_history()}


class _Finder:
    def __init__(self, items: Sequence[InputItem], earlier: Sequence[StoredItem]) -> None:
        self._items = items
        self._earlier = earlier
        # Most requests repeat nothing, so an item is read only once it is in question.
        self._sent = cache(lambda at: _meaning(items[at], f"input[{at}]"))
        self._stored = cache(lambda at: _meaning(earlier[at].decoded, "input"))

    def named(self) -> dict[int, int]:
        """The duplicates that an id or a call id shows, each with the position of its original."""
        by_id = {item.id: at for at, item in enumerate(self._earlier)}
        # For each call id the call, or its output if it has one.
        by_call_id = {_call_id(item.decoded): at for at, item in enumerate(self._earlier)}
        found = {}
        for at, item in enumerate(self._items):
            call_id = _call_id(item)
            same_id = by_id.get(first_string(item, "id") or "")
            same_call = by_call_id.get(call_id) if call_id else None
            for original in (same_id, same_call):
                if original is not None and self._repeats(at, original):
                    found[at] = original
            if at not in found and type_of(item) in _CALLS:
                by_call_id.pop(call_id, None)  # A new call has taken the id, and its output is new too.
        return found

    def before(self, named: dict[int, int]) -> list[int]:
        """The duplicates without an id that stand before the last named one, such as the user's messages."""
        if not named:
            return []
        last = max(named)
        others = [at for at in range(last) if at not in named]
        if not others:
            return []
        taken = set(named.values())
        unmatched = Counter(self._stored(at) for at in range(named[last]) if at not in taken)
        found = []
        for at in others:
            if unmatched[self._sent(at)]:
                unmatched[self._sent(at)] -= 1
                found.append(at)
        return found

    def whole_history(self) -> range:
        """The positions of the history, if the items begin with all of it. They may lack its reasoning."""
        count, answered = 0, False
        for original, stored in enumerate(self._earlier):
            if count < len(self._items) and self._repeats(count, original):
                count += 1
                answered |= stored.decoded.get("role") == "assistant" or type_of(stored.decoded) in _CALLS
            elif type_of(stored.decoded) != "reasoning":
                return range(0)
        return range(count if answered else 0)

    def _repeats(self, at: int, original: int) -> bool:
        kind = type_of(self._items[at])
        if kind != type_of(self._earlier[original].decoded):
            return False
        # Reasoning may come back without its text.
        return self._sent(at) in (self._stored(original), _NO_REASONING)


def _call_id(item: InputItem) -> str | None:
    return first_string(item, "call_id") if item.get("type") in _CALLS + _OUTPUTS else None


def _meaning(item: InputItem, where: str) -> Hashable:
    """What an item puts in the prompt. A client may send it back in another shape than it was stored in."""
    turns = Turns("input")
    read_item(item, where, turns, ContentReader())
    return type_of(item), json.encode(item.get("tools")), *map(_said, turns.finish())


def _said(message: Message) -> Hashable:
    parts = message.content if isinstance(message.content, list) else []
    sources = tuple(part.source for part in parts if isinstance(part, MediaPart))
    calls = tuple((call.id, call.name, repr(call.arguments)) for call in message.tool_calls)
    return message.role, text_of(message.content), sources, message.reasoning, calls, message.call_id


_NO_REASONING = _meaning({"type": "reasoning"}, "input")
