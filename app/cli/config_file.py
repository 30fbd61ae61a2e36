"""`--config FILE`: flags as YAML."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from app.cli.options import Option, checked, named_option
from app.cli.spellings import FLAGS, SETTINGS, flag_name
from app.cli.vllm_flags import Takes
from app.errors import StartupError


def with_config_file(options: list[Option]) -> list[Option]:
    """The file's options, less those that the command line replaces, and then the command line's."""
    paths = [option.values[0] for option in options if option.flag.name == "--config"]
    if not paths:
        return options
    if len(paths) > 1:
        raise StartupError("--config can be given only once.")
    try:
        saved = [option for name, value in _load(paths[0]).items() if (option := _option(str(name), value))]
    except StartupError as error:
        raise StartupError(f"--config: {error}") from None
    typed = [option for option in options if option.flag.name != "--config"]
    return [option for option in saved if not _is_replaced(option, typed)] + typed


def _is_replaced(saved: Option, typed: list[Option]) -> bool:
    return any(option.flag == saved.flag and option.keys in ("", saved.keys) for option in typed)


def _load(path: str) -> dict[Any, Any]:
    try:
        # Given a file, YAML's errors don't quote the line, which may hold a key or a password.
        with Path(path).open("rb") as file:
            values = yaml.safe_load(file) or {}
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(" ".join(str(error).split())) from None
    if not isinstance(values, dict):
        raise StartupError(f"{path} must map flags to values, as in `port: 8000`.")
    return values


def _option(name: str, value: Any) -> Option | None:
    """None for an entry that asks for nothing."""
    if value is None or value == []:
        return None
    head, dot, keys = name.partition(".")
    option = named_option(flag_name(head) + dot + keys)
    if option.flag.name == "--config":
        raise StartupError("one file can't name another.")
    if isinstance(value, bool) and not option.keys:
        return _switched(option, value)
    items = value if isinstance(value, list) and not option.keys else [value]
    return checked(replace(option, values=tuple(map(_word, items))))


def _switched(option: Option, value: bool) -> Option | None:
    flag = option.flag
    if flag.name in SETTINGS and flag.takes is not Takes.NOTHING:
        return replace(option, values=("on" if value else "off",))  # YAML reads these two words as booleans.
    if value:
        return checked(option)
    if flag.name not in FLAGS:  # It is another platform's.
        return replace(option, spelling=f"--no-{flag.name[2:]}")
    if flag.off_names and not option.is_off:
        return replace(option, spelling=flag.off_names[0])
    return None


def _word(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict | list | bool) else str(value)
