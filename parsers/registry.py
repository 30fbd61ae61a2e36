"""Finds a family by name, by chat template or by architecture."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points

from parsers.families import BUILT_IN
from parsers.families.plain import PLAIN
from parsers.family import Family


@cache
def _families() -> tuple[Family, ...]:
    """Other packages' families come first, so that one can refine or replace a family of ours."""
    found = []
    for entry in sorted(entry_points(group="prefrontal.families"), key=lambda entry: entry.name):
        family = entry.load()
        if not isinstance(family, Family):
            raise TypeError(f"The entry point {entry.name} = {entry.value} is not a parsers.Family.")
        found.append(family)
    return (*found, *BUILT_IN)


def get_family(name: str) -> Family:
    return _find(name, "model family", {family.name: family for family in reversed(_families())})


def detect_family(template: str | None, architectures: Sequence[str] = ()) -> Family | None:
    template = template or ""
    families = _families()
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
    """Each flag replaces its own half of the detected family, unless it names what was detected."""
    family = detected or PLAIN
    if tool_call_parser and tool_call_parser not in (family.name, *family.tool_call_parsers):
        family = _with_calls(family, _named(tool_call_parser, "tool_call_parsers", "tool-call parser"))
    if reasoning_parser:
        source = _named(reasoning_parser, "reasoning_parsers", "reasoning parser")
        if not (family.reasoning and reasoning_parser in (family.name, *family.reasoning_parsers)):
            family = replace(family, name=reasoning_parser) if family is PLAIN else family
            family = _with_reasoning(family, source, keep_switch=bool(detected and detected.has_calls))
    return family


def _with_calls(family: Family, source: Family) -> Family:
    if source.calls == family.calls:
        return family
    if source.calls and not source.calls.openers and not source.calls.unmarked:
        return source  # Its calls are messages, whose frame only its own reasoning rules read.
    chosen = replace(source, reasoning=family.reasoning)
    return chosen if family is PLAIN else replace(chosen, thinking=family.thinking)


def _with_reasoning(family: Family, source: Family, keep_switch: bool) -> Family:
    thinking = family.thinking if keep_switch else source.thinking
    return replace(family, reasoning=source.reasoning, thinking=thinking)


@cache
def _without_reasoning(family: Family) -> Family:
    return replace(family, reasoning=None)


def _named(name: str, flag: str, what: str) -> Family:
    families = _families()[::-1]
    names = {alias: family for family in families for alias in getattr(family, flag)}
    return _find(name, what, names | {family.name: family for family in families})


def _find(name: str, what: str, names: dict[str, Family]) -> Family:
    if name not in names:
        raise LookupError(f"Unknown {what} {name!r}. Choose from: {', '.join(sorted(names))}.")
    return names[name]
