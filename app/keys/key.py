"""One key, and the search for the one that a client holds."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias


@dataclass(frozen=True)
class Key:
    # Its row in the counts that front-ends share. It stays the same for as long as the server runs.
    index: int = 0
    name: str = "anonymous"
    max_sequences: int | None = None
    digest: bytes = field(default=b"", repr=False)
    # May use the routes that change the server for everyone.
    admin: bool = False
    # May send `kv_transfer_params`.
    kv_transfer: bool = False
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    # As in vLLM's scheduler, lower runs sooner. None if no key of the server has one.
    priority: int | None = None
    group: str | None = None
    # A hit in any cache shows in timing, so keys share entries only if this is equal.
    cache_owner: bytes = field(default=b"", repr=False, compare=False)
    # Whether the server has other keys, for which this one must leave room.
    has_share: bool = field(default=False, compare=False)

    def share_of(self, limit: int) -> int:
        """What this key may hold of a limit on memory."""
        return limit // 2 if self.has_share else limit

    def granted_priority(self, asked: int) -> int:
        """A request may stand back from its key's priority, but never pass it. 0 asks for nothing."""
        if self.priority is None:
            return asked
        return max(asked, self.priority) if asked else self.priority


ANONYMOUS = Key()
# A server's keys, by digest.
Keys: TypeAlias = Mapping[bytes, Key]


def digest_of(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def find_key(keys: Keys, secret: bytes) -> Key | None:
    """Only digests are compared, so the time taken doesn't say how close a guess came."""
    return keys.get(digest_of(secret))
