"""Finds the flag that a name stands for, among ours and vLLM's."""

from dataclasses import replace
from difflib import get_close_matches
from importlib.metadata import entry_points
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from app.cli.vllm_flags import VLLM_FLAGS, Flag, Takes
from app.errors import StartupError
from app.settings import Settings

_MAX_CANDIDATES_SHOWN = 6


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def setting_type(setting: str) -> Any:
    """Of `int | None` it is `int`, and of `list[str]` it is `list`."""
    annotation = Settings.model_fields[setting].annotation
    if get_origin(annotation) in (Union, UnionType):
        annotation = next(member for member in get_args(annotation) if member is not NoneType)
    return get_origin(annotation) or annotation


def _setting_flag(setting: str) -> Flag:
    """It keeps the spellings of vLLM's flag of the same name."""
    name = flag_name(setting)
    takes = {bool: Takes.NOTHING, list: Takes.VALUES}.get(setting_type(setting), Takes.VALUE)
    flag = replace(VLLM_FLAGS.get(name, Flag(name, takes)), takes=takes)
    if takes is Takes.NOTHING and not flag.off_names:
        return replace(flag, off_names=(f"--no-{name[2:]}",))
    return flag


# The setting behind each flag that has one.
SETTINGS = {flag_name(setting): setting for setting in Settings.model_fields}
FLAGS = VLLM_FLAGS | {name: _setting_flag(setting) for name, setting in SETTINGS.items()}
_BY_SPELLING = {spelling: flag for flag in FLAGS.values() for spelling in flag.spellings}


def find_flag(typed: str) -> tuple[Flag, str]:
    """The flag, and its spelling in full. As in vLLM, underscores are dashes and a name may be cut short."""
    spelling = typed.replace("_", "-")
    if spelling not in _BY_SPELLING:
        spelling = _completed(spelling)
    if spelling in _BY_SPELLING:
        return _BY_SPELLING[spelling], spelling
    if spelling == "--omni":  # `vllm` looks for this one before it parses anything.
        raise StartupError("--omni is not supported: it starts vLLM-Omni, another server. Use `vllm serve`.")
    if _has_other_platform():
        return Flag(spelling, Takes.VALUES, is_engine_flag=True), spelling
    similar = get_close_matches(spelling, _BY_SPELLING, n=1, cutoff=0.8)
    advice = f"Did you mean {similar[0]}?" if similar else "See prefrontal serve --help."
    raise StartupError(f"{typed} is not a flag of Prefrontal or of vLLM 0.35.0. {advice}")


def _completed(start: str) -> str:
    """Only vLLM's flags count, so that a flag of ours never spoils an abbreviation that works there."""
    found = [name for flag in VLLM_FLAGS.values() for name in flag.spellings if name.startswith(start)]
    # Earlier releases took what is unambiguous among the engine's flags.
    engine_names = [name for name in found if _BY_SPELLING[name].is_engine_flag]
    if len(engine_names) == 1:
        return engine_names[0]
    if len(found) > 1:
        more = " and others" if len(found) > _MAX_CANDIDATES_SHOWN else ""
        raise StartupError(
            f"{start} is ambiguous: it begins {', '.join(found[:_MAX_CANDIDATES_SHOWN])}{more}."
        )
    return found[0] if found else start


def _has_other_platform() -> bool:
    """A plug-in for other hardware may add flags to vLLM's parser, which then has to judge them."""
    return any(entry.name != "prefrontal" for entry in entry_points(group="vllm.platform_plugins"))
