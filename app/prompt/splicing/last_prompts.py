"""The last prompt of each conversation, and the way to it from that conversation's next request.

A request names no conversation. So a prompt is kept under the assistant's last message and its position, and
a new request looks under each of its own last few. What it finds is compared with it, message by message.

Values are compared as JSON. Python's `==` overlooks what a template prints: the order of keys, and whether a
value is `1`, `1.0` or `true`.
"""

import sys
import zlib
from array import array
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec import json
from msgspec.structs import replace

from app.cache import SizedCache, decoded_size
from app.prompt.messages import Conversation, Message, last_assistant_positions
from app.prompt.splicing.splice import Rendered

CACHE_BYTES = 128 * 2**20
_POSITIONS_TRIED = 4


class LastPrompt(NamedTuple):
    rendered: Rendered
    tokens: "array[int]"
    position: int
    """That of the assistant's last message."""
    history_size: int
    """The memory that the messages up to that one take."""


def new_cache() -> SizedCache[LastPrompt]:
    return SizedCache(CACHE_BYTES, largest_share=1 / 8)


class Lookup:
    """One request's use of the cache. Raises `UnicodeEncodeError` if a text has half a surrogate pair.

    `circumstances` is all else that the prompt depends on, and whom it belongs to.
    """

    def __init__(self, cache: SizedCache[LastPrompt], conversation: Conversation, circumstances: object):
        self._cache = cache
        self._messages = conversation.messages
        self._settings = json.encode((circumstances, replace(conversation, messages=())))
        self._key: Hashable = None
        self.found: LastPrompt | None = None
        for position in islice(last_assistant_positions(self._messages), _POSITIONS_TRIED):
            key = self._key_at(position)
            last = cache.get(key)
            if last and _are_same(last.rendered.conversation.messages[: position + 1], self._messages):
                self._key, self.found = key, last
                break

    def keep(self, rendered: Rendered, tokens: "array[int]") -> None:
        """In place of the prompt that was found."""
        position = next(last_assistant_positions(self._messages), None)
        if position is None:
            return
        start, history_size = (self.found.position + 1, self.found.history_size) if self.found else (0, 0)
        history_size += decoded_size(json.encode(self._messages[start : position + 1]))
        size = history_size + decoded_size(json.encode(self._messages[position + 1 :]))
        size += decoded_size(self._settings) + sys.getsizeof(rendered.text) + sys.getsizeof(tokens)
        last = LastPrompt(rendered, tokens, position, history_size)
        self._cache.put(self._key_at(position), last, size, replaces=self._key)

    def _key_at(self, position: int) -> Hashable:
        latest = json.encode(self._messages[max(position - 1, 0) : position + 1])
        return self._settings, position, zlib.crc32(latest)


def _are_same(old: Sequence[Message], new: Sequence[Message]) -> bool:
    """Whether `new` begins with `old`. Most of a resent history consists of the very same objects."""
    others = [at for at, message in enumerate(old) if message is not new[at]]
    return json.encode([old[at] for at in others]) == json.encode([new[at] for at in others])
