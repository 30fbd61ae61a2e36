"""API keys: where they come from, and which one a client holds."""

import hashlib
import hmac
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from app.errors import StartupError
from app.settings import Settings

_OPTION = re.compile(r"name=(?P<name>[\w.@-]{1,64})|max_sequences=(?P<max_sequences>[1-9][0-9]*)")


@dataclass(frozen=True)
class Key:
    index: int = 0
    name: str = "anonymous"
    max_sequences: int | None = None
    digest: bytes = field(default=b"", repr=False)


ANONYMOUS = Key()


def load_keys(settings: Settings) -> list[Key]:
    secrets = settings.api_key or os.environ.get("VLLM_API_KEY", "").split()
    if not all(secret.strip() for secret in secrets):
        raise StartupError("--api-key is empty. Give a key, or leave the flag out to serve without keys.")
    entries: list[tuple[str, dict[str, str]]] = [(secret.strip(), {}) for secret in secrets]
    if settings.api_key_file:
        entries += _read_file(settings.api_key_file)
    # A key that is given twice keeps its last options.
    return [
        Key(
            index,
            options.get("name", f"key-{index}"),
            int(options.get("max_sequences", 0)) or None,
            _digest(secret.encode()),
        )
        for index, (secret, options) in enumerate(dict(entries).items(), start=1)
    ]


def find_key(keys: list[Key], secret: bytes) -> Key | None:
    """Digests have one length, and every key is compared, so the time taken says nothing about a key."""
    digest = _digest(secret)
    found = [key for key in keys if hmac.compare_digest(key.digest, digest)]
    return found[0] if found else None


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def _read_file(path: str) -> list[tuple[str, dict[str, str]]]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise StartupError(f"--api-key-file: can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartupError(f"--api-key-file: {path} is not UTF-8 text. Save it as UTF-8.") from None
    entries = []
    for number, line in enumerate(lines, start=1):
        if words := re.sub(r"(^|\s)#.*", "", line).split():
            options = [_OPTION.fullmatch(word) for word in words[1:]]
            if not all(options) or _OPTION.fullmatch(words[0]):
                raise StartupError(f"{path}, line {number}: expected KEY [name=NAME] [max_sequences=N].")
            entries.append((words[0], {k: v for o in options if o for k, v in o.groupdict().items() if v}))
    if not entries:
        raise StartupError(f"--api-key-file: {path} holds no key.")
    return entries
