"""Makes the server's keys from the flags and the key file, and keeps each one's index as the file changes."""

import os
from pathlib import Path

from app.errors import StartupError
from app.keys.file import Options, parse_key_file
from app.keys.key import Key, Keys, digest_of
from app.settings import Settings

# Shared memory can't grow, so it is made with rows for this many keys beyond those at the start.
SPARE_KEYS = 2**14


def load_keys(settings: Settings) -> Keys:
    """The keys at the start, numbered in their order."""
    path = settings.api_key_file
    try:
        data = Path(path).read_bytes() if path else b""
    except OSError as error:
        raise StartupError(f"--api-key-file: can't read {path}: {error.strerror}.") from None
    entries = _entries(settings, data)
    return _keys(settings, entries, {digest: index for index, digest in enumerate(entries, start=1)})


class KeyRegistry:
    """Remembers the index of every key that the server has had.

    A revoked key keeps its index, since its replies may still run and it may come back. Only when no
    index is unused does a new key take that of a revoked one.
    """

    def __init__(self, settings: Settings, first_keys: Keys) -> None:
        self._settings = settings
        self._indexes = {digest: key.index for digest, key in first_keys.items()}
        self._capacity = len(first_keys) + SPARE_KEYS

    def keys_for(self, data: bytes) -> Keys:
        """The keys that hold with `data` in the key file. Raises `StartupError` if it is broken."""
        entries, indexes = _entries(self._settings, data), self._indexes
        if len(entries) > self._capacity:
            raise StartupError(f"--api-key-file: more than {self._capacity} keys need a restart.")
        revoked = iter([digest for digest in indexes if digest not in entries])
        for digest in entries:
            if digest not in indexes:
                is_full = len(indexes) == self._capacity
                indexes[digest] = indexes.pop(next(revoked)) if is_full else len(indexes) + 1
        return _keys(self._settings, entries, indexes)


def _entries(settings: Settings, data: bytes) -> dict[bytes, Options]:
    secrets = settings.api_key or os.environ.get("VLLM_API_KEY", "").split()
    if not all(secret.strip() for secret in secrets):
        raise StartupError("--api-key is empty. Give a key, or leave the flag out to serve without keys.")
    entries: dict[str, Options] = {secret.strip(): {} for secret in secrets}
    if settings.api_key_file:
        entries |= parse_key_file(settings.api_key_file, data)
    return {digest_of(secret.encode()): options for secret, options in entries.items()}


def _keys(settings: Settings, entries: dict[bytes, Options], indexes: dict[bytes, int]) -> Keys:
    # A key without a priority could otherwise ask for one that outranks all those that have one.
    priority = 0 if any("priority" in options for options in entries.values()) else None
    # Revoked keys count too: what a lone key has left in the caches is not for the one that replaces it.
    isolates = len(indexes) > 1 if settings.isolate_prefix_cache is None else settings.isolate_prefix_cache
    keys = {}
    for digest, options in entries.items():
        index = indexes[digest]
        defaults: Options = {"name": f"key-{index}", "priority": priority, "has_share": len(entries) > 1}
        if isolates:
            defaults["cache_owner"] = _cache_owner(digest, options.get("group"))
        keys[digest] = Key(index=index, digest=digest, **(defaults | options))
    return keys


def _cache_owner(digest: bytes, group: str | None) -> bytes:
    """It is the same on every replica, so that they can share a KV store."""
    return digest_of(f"\0group {group}".encode()) if group else digest
