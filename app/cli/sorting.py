"""Sends each option where it belongs: to a setting, to the engine, or to a line that explains it."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from app.cli.flag_rules import VERDICTS, Refused, SameAs, Unneeded
from app.cli.options import Option
from app.cli.spellings import SETTINGS
from app.cli.values import dotted_value
from app.cli.vllm_flags import Takes
from app.errors import StartupError

# The JSON flags of which some keys have a verdict.
_JUDGED_BY_KEY = {entry.partition(".")[0] for entry in VERDICTS if "." in entry}


@dataclass
class SortedOptions:
    # By the name of the setting that they are for.
    settings: dict[str, list[Option]] = field(default_factory=dict)
    engine: list[Option] = field(default_factory=list)
    # A line for each flag that is left out, by its entry in `VERDICTS`.
    notes: dict[str, str] = field(default_factory=dict)

    def add(self, option: Option) -> None:
        """Raises `StartupError` for a flag that is refused."""
        if setting := SETTINGS.get(option.flag.name):
            self.settings.setdefault(setting, []).append(option)
            return
        for part in _key_by_key(option):
            self._judge(part)

    def _judge(self, option: Option) -> None:
        entry = _entry(option)
        # No value is shown but the entry's own, since one may be secret.
        shown = option.spelling + entry.removeprefix(option.flag.name)
        match VERDICTS.get(entry):
            case SameAs() as verdict:
                self.settings.setdefault(verdict.setting, []).append(_for_setting(option, verdict))
            case Unneeded(reason):
                outcome = "has no effect" if option.is_off else "isn't needed"
                self.notes[entry] = f"{shown} {outcome}: {reason}"
            case Refused() if _asks_for_nothing(option):
                self.notes[entry] = f"{shown} isn't needed: it is always off."
            case Refused(reason, instead):
                raise StartupError(f"{shown} is not supported: {reason} {instead}")
            case None:
                self.engine.append(option)


def _key_by_key(option: Option) -> list[Option]:
    """`--flag '{"a": 1, "b": 2}'` as `--flag.a 1` and `--flag.b 2`, where a key has a verdict of its own."""
    if option.keys or option.flag.name not in _JUDGED_BY_KEY:
        return [option]
    try:
        members: dict[str, Any] = dict(json.loads(option.values[0]))
    except (ValueError, TypeError):
        raise StartupError(f"{option.spelling} takes a JSON object.") from None
    if not any(f"{option.flag.name}.{key}" in VERDICTS for key in members):
        return [option]
    return [replace(option, keys=f".{key}", values=(json.dumps(value),)) for key, value in members.items()]


def _entry(option: Option) -> str:
    """The narrowest entry of `VERDICTS` that fits, or else the flag's name."""
    name = option.flag.name
    narrow = name + option.keys if option.keys else " ".join([name, *option.values])
    return narrow if narrow in VERDICTS else name


def _asks_for_nothing(option: Option) -> bool:
    if option.keys:
        return _entry(option) != option.flag.name and not dotted_value(option)
    return option.is_off or option.values in (("",), ("None",))


def _for_setting(option: Option, verdict: SameAs) -> Option:
    """The option as it would be under the setting's own flag."""
    flag = option.flag
    if flag.takes is not Takes.NOTHING:
        return Option(flag, flag.name, (str(dotted_value(option)),))
    is_off = option.is_off != verdict.is_opposite
    return Option(flag, flag.off_names[0] if is_off else flag.name)
