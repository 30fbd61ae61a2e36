"""The format of --api-key-file. No message here quotes the file."""

import re
from typing import Any

from app.errors import StartupError

_LINE = (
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

Options = dict[str, Any]


def parse_key_file(path: str, data: bytes) -> dict[str, Options]:
    """The options of each secret. A key that is given twice keeps its last options."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise StartupError(f"--api-key-file: {path} is not UTF-8 text. Save it as UTF-8.")
    entries = {}
    for number, line in enumerate(text.splitlines(), start=1):
        if words := re.sub(r"(^|\s)#.*", "", line).split():
            options = [_OPTION.fullmatch(word) for word in words[1:]]
            if not all(options) or (_OPTION.fullmatch(words[0]) and "=" in words[0]):
                raise StartupError(f"{path}, line {number}: expected {_LINE}.")
            entries[words[0]] = dict(_typed(option) for option in options if option)
    if not entries:
        raise StartupError(f"--api-key-file: {path} holds no key.")
    return entries


def is_cut_short(data: bytes, earlier: bytes) -> bool:
    """Whether `data` breaks off in a line that the `earlier` file had whole.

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


def _typed(option: re.Match[str]) -> tuple[str, Any]:
    field = str(option.lastgroup)
    if "=" not in option[0]:
        return field, True
    return field, option[field] if field in ("name", "group") else int(option[field])
