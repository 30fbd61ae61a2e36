"""Finds a family by name, by chat template or by architecture."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from typing import TypeVar

from parsers.families import BUILT_IN
from parsers.families.plain import PLAIN
from parsers.family import Family

_Found = TypeVar("_Found")
_NOUNS = {"reasoning_parsers": "reasoning parser", "tool_call_parsers": "tool-call parser"}
# vLLM's names for formats that no family declares. Such a flag leaves the format to the chat template.
_LEFT_TO_THE_TEMPLATE = {
    "reasoning_parsers": ("beam", "ernie45", "hf", "hy_v3", "hy_v4", "k2_horizon", "plamo3"),
    "tool_call_parsers": (
        *("apertus", "beam", "dots", "ernie45", "functiongemma", "gigachat3", "granite-20b-fc", "hf"),
        *("hunyuan_a13b", "hy_v3", "hy_v4", "internlm", "k2_horizon", "longcat", "mimo", "minicpm5", "olmo3"),
        *("phi4_mini_json", "plamo3", "step3", "xlam", "zaya", "zaya_xml"),
    ),
}

# Stands for a parser that only a plug-in of vLLM's defines. The model's own family must have that half.
PLUG_IN = "plug-in"


@cache
def declared_families() -> tuple[Family, ...]:
    """Every family. Other packages' come first, so that one can refine or replace a built-in one."""
    found = []
    for entry in sorted(entry_points(group="prefrontal.families"), key=lambda entry: entry.name):
        family = entry.load()
        if not isinstance(family, Family):
            raise TypeError(f"The entry point {entry.name} = {entry.value} is not a parsers.Family.")
        found.append(family)
    return (*found, *BUILT_IN)


def get_family(name: str) -> Family:
    """The family of this name. Raises `LookupError` if there is none."""
    return _find(name, "model family", {family.name: family for family in reversed(declared_families())})


def detect_family(template: str | None, architectures: Sequence[str] = ()) -> Family | None:
    """The family whose `fingerprints` the template holds, or that lists one of the `architectures`."""
    template = template or ""
    families = declared_families()
    matches = [f for f in families if any(all(text in template for text in mark) for mark in f.fingerprints)]
    # A template that shows only think tags says less than an architecture does.
    found = [family for family in matches if family.has_calls or family not in BUILT_IN]
    found += [family for family in families if set(family.architectures) & set(architectures)]
    family = next(iter(found + matches), None)
    if family is None or not template or not family.reasoning_signs:
        return family
    return family if any(sign in template for sign in family.reasoning_signs) else _without_reasoning(family)


def choose_family(
    detected: Family | None, reasoning_parser: str | None, tool_call_parser: str | None
) -> Family:
    """The family that vLLM's two parser flags ask for. Raises `LookupError` if none can be made.

    Each flag replaces its own half of the detected family, reasoning or calls, unless it names that family.
    """
    family = detected or PLAIN
    if reasoning_parser == PLUG_IN and not family.reasoning:
        raise _needs_plug_in("--reasoning-parser-plugin", "reasoning", "--reasoning-parser")
    if tool_call_parser == PLUG_IN and not family.has_calls:
        raise _needs_plug_in("--tool-parser-plugin", "calls", "--tool-call-parser")
    if tool_call_parser and tool_call_parser not in (family.name, *family.tool_call_parsers):
        if source := _named(tool_call_parser, "tool_call_parsers"):
            family = _with_calls(family, source)
        elif not family.has_calls:
            raise _not_derived("--tool-call-parser", tool_call_parser)
    if reasoning_parser:
        source = _named(reasoning_parser, "reasoning_parsers")
        if source is None:
            if not (family.reasoning or family.has_calls):
                raise _not_derived("--reasoning-parser", reasoning_parser)
        elif not (family.reasoning and reasoning_parser in (family.name, *family.reasoning_parsers)):
            family = replace(family, name=reasoning_parser) if family is PLAIN else family
            family = _with_reasoning(family, source, keep_switch=bool(detected and detected.has_calls))
    return family


def check_parser_names(reasoning_parser: str | None, tool_call_parser: str | None) -> None:
    """Raise `LookupError` for an unknown parser name. This needs no template."""
    if tool_call_parser:
        _named(tool_call_parser, "tool_call_parsers")
    if reasoning_parser:
        _named(reasoning_parser, "reasoning_parsers")


def _not_derived(flag: str, name: str) -> LookupError:
    return LookupError(
        f"{flag} {name} takes its format from the chat template, and nothing reads this template back. "
        "Give the model's template for tools with --chat-template, or leave the flag out."
    )


def _needs_plug_in(flag: str, what: str, parser_flag: str) -> LookupError:
    return LookupError(
        f"{flag} is not supported: no plug-in is loaded, and the chat template shows no format for {what}. "
        f"Name a known one with {parser_flag}, or declare a family (docs/adding-a-family.md)."
    )


def _with_calls(family: Family, source: Family) -> Family:
    """The family with the calls of `source`."""
    if source.calls == family.calls:
        return family
    if source.calls and not source.calls.openers and not source.calls.unmarked:
        return source  # Its calls are messages, whose frame only its own reasoning rules read.
    chosen = replace(source, reasoning=family.reasoning)
    return chosen if family is PLAIN else replace(chosen, thinking=family.thinking)


def _with_reasoning(family: Family, source: Family, keep_switch: bool) -> Family:
    """The family with the reasoning of `source` and, unless `keep_switch`, its thinking variables."""
    thinking = family.thinking if keep_switch else source.thinking
    return replace(family, reasoning=source.reasoning, thinking=thinking)


@cache
def _without_reasoning(family: Family) -> Family:
    return replace(family, reasoning=None)


def _named(name: str, flag: str) -> Family | None:
    """The family that a flag's value names. None if that name leaves the format to the template."""
    if name == PLUG_IN:
        return None
    families = declared_families()[::-1]
    names: dict[str, Family | None] = dict.fromkeys(_LEFT_TO_THE_TEMPLATE[flag])
    names |= {alias: family for family in families for alias in getattr(family, flag)}
    names |= {family.name: family for family in families}
    return _find(name, _NOUNS[flag], names)


def _find(name: str, what: str, names: Mapping[str, _Found]) -> _Found:
    if name not in names:
        raise LookupError(f"Unknown {what} {name!r}. Choose from: {', '.join(sorted(names))}.")
    return names[name]
