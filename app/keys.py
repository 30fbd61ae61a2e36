"""API keys: what a key may do, how the flags and the key file give the server's keys, and finding one."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from app.decoding import normalize_text
from app.errors import StartupError

if TYPE_CHECKING:  # `prefrontal check` reads the key file too, and does without the settings.
    from app.settings import Settings

# Shared memory can't grow, so it is made with rows for this many keys beyond those at start-up.
SPARE_KEYS = 2**14

_LINE_SYNTAX = (
    "KEY [name=NAME] [group=NAME] [max_sequences=N] [requests_per_minute=N] [tokens_per_minute=N] "
    "[priority=N] [admin] [kv_transfer]"
)
# Each group is named after a field of `Key`.
_OPTION = re.compile(
    r"""name=(?P<name>[\w.@-]{1,64})
    | group=(?P<group>[\w.@-]{1,64})
    | max_sequences=(?P<max_sequences>[1-9][0-9]*)
    | requests_per_minute=(?P<requests_per_minute>[1-9][0-9]{0,14})
    | tokens_per_minute=(?P<tokens_per_minute>[1-9][0-9]{0,14})
    | priority=(?P<priority>[-+]?[0-9]{1,9})
    | (?P<admin>admin)
    | (?P<kv_transfer>kv_transfer)""",
    re.VERBOSE,
)

_Options: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Key:
    """An API key's identity, limits and rights. It holds only a digest of the secret."""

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

    @property
    def owner(self) -> str:
        """Its name in the store and among rollouts. It is the same on every replica, whatever its options."""
        if not self.digest:
            return "anonymous"
        return hashlib.sha256(b"prefrontal owner " + self.digest).hexdigest()[:32]

    def share_of(self, limit: int) -> int:
        """The part of a limit on memory that this key may hold."""
        return limit // 2 if self.has_share else limit

    def granted_priority(self, asked: int) -> int:
        """The priority of a request that asks for `asked`: never ahead of its key's. 0 asks for nothing."""
        if self.priority is None:
            return asked
        return max(asked, self.priority) if asked else self.priority


ANONYMOUS = Key()
# A server's keys, by digest.
Keys: TypeAlias = Mapping[bytes, Key]


def find_key(keys: Keys, secret: bytes) -> Key | None:
    """The key with this secret. Only digests are compared, so timing doesn't say how close a guess came."""
    return keys.get(_digest(secret))


def load_keys(settings: "Settings") -> Keys:
    """The keys at start-up, numbered in their order."""
    entries = _entries(settings, _read(settings.api_key_file) if settings.api_key_file else b"")
    return _keys(settings, entries, {digest: index for index, digest in enumerate(entries, start=1)})


def secret_in_file(path: str, name: str) -> str:
    """The secret with that name in a key file, or else its first. Raises `StartupError` if it has none."""
    lines = list(_words_by_line(path, _read(path)).values())
    return next((words for words in lines if f"name={name}" in words[1:]), lines[0])[0]


class KeyRegistry:
    """Makes the keys anew when the key file changes, and remembers every key's index.

    A revoked key keeps its index, since its replies may still run and it may come back. Only when no
    index is unused does a new key take that of a revoked one.
    """

    def __init__(self, settings: "Settings", first_keys: Keys) -> None:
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


def is_half_written(data: bytes, earlier: bytes) -> bool:
    """Whether the key file `data` breaks off in a line that the `earlier` file had whole.

    What is left of such a line still parses: as a shorter key, or as a key without its limits.
    """
    last = data.rpartition(b"\n")[2].strip()
    if not last or last.startswith(b"#"):
        return False
    lines = [line.strip() for line in earlier.splitlines()]
    if last in lines:
        return False
    if not earlier.endswith(b"\n"):
        # Its author writes no final line break, so a line with fewer options may be meant. Half a key is not.
        lines = [line.split()[0] for line in lines if line]
    return any(line.startswith(last) and line != last for line in lines)


def _entries(settings: "Settings", data: bytes) -> dict[bytes, _Options]:
    """The options of each key by its digest, from the flags and from `data`, the key file."""
    secrets = settings.api_key or os.environ.get("VLLM_API_KEY", "").split()
    if not all(secret.strip() for secret in secrets):
        raise StartupError("--api-key is empty. Give a key, or leave the flag out to serve without keys.")
    entries: dict[str, _Options] = {secret.strip(): {} for secret in secrets}
    if settings.api_key_file:
        entries |= _parse_key_file(settings.api_key_file, data)
    return {_digest(secret.encode()): options for secret, options in entries.items()}


def _keys(settings: "Settings", entries: dict[bytes, _Options], indexes: dict[bytes, int]) -> Keys:
    """Make the keys from their options, with the defaults that depend on the other keys."""
    # A key without a priority could otherwise ask for one that outranks all those that have one.
    priority = 0 if any("priority" in options for options in entries.values()) else None
    # Revoked keys count too: what a lone key has left in the caches is not for the one that replaces it.
    isolates = len(indexes) > 1 if settings.isolate_prefix_cache is None else settings.isolate_prefix_cache
    keys = {}
    for digest, options in entries.items():
        index = indexes[digest]
        defaults: _Options = {"name": f"key-{index}", "priority": priority, "has_share": len(entries) > 1}
        if isolates:
            defaults["cache_owner"] = _cache_owner(digest, options.get("group"))
        keys[digest] = Key(index=index, digest=digest, **(defaults | options))
    return keys


def _cache_owner(digest: bytes, group: str | None) -> bytes:
    """What stands for a key or its group in caches. It is equal on all replicas, for a shared KV store."""
    return _digest(f"\0group {group}".encode()) if group else digest


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise StartupError(f"--api-key-file: can't read {path}: {error.strerror}.") from None


def _words_by_line(path: str, data: bytes) -> dict[int, list[str]]:
    """The words of each line that has a key, by the line's number and without its comment."""
    try:
        text = normalize_text(data.decode())
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # UTF-16 without a byte-order mark decodes, with NULs.
        raise StartupError(f"--api-key-file: {path} is not UTF-8 text. Save it as UTF-8.")
    lines = {
        number: words
        for number, line in enumerate(text.splitlines(), start=1)
        if (words := re.sub(r"(^|\s)#.*", "", line).split())
    }
    if not lines:
        raise StartupError(f"--api-key-file: {path} holds no key.")
    return lines


def _parse_key_file(path: str, data: bytes) -> dict[str, _Options]:
    """The options of each secret. A repeated key keeps its last options. No error quotes the file."""
    entries = {}
    for number, (secret, *words) in _words_by_line(path, data).items():
        options = [_OPTION.fullmatch(word) for word in words]
        if not all(options) or (_OPTION.fullmatch(secret) and "=" in secret):
            raise StartupError(f"{path}, line {number}: expected {_LINE_SYNTAX}.")
        entries[secret] = dict(_name_and_value(option) for option in options if option)
    return entries


def _name_and_value(option: re.Match[str]) -> tuple[str, Any]:
    name = str(option.lastgroup)
    if "=" not in option[0]:
        return name, True
    return name, option[name] if name in ("name", "group") else int(option[name])
