"""Markers: short patterns of bounded length that can tell when they need more text."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

# Ends the lexer's input while the output may go on. Decoded text never holds a surrogate.
MORE = "\udffd"
_HIT_END = f"{MORE}?\\Z"


@dataclass(frozen=True)
class Run:
    """As many characters of one regular-expression class as there are, up to `limit`."""

    characters: str
    limit: int
    required: bool = True


@dataclass(frozen=True)
class Capture:
    field: str
    marker: "Marker" = ()


@dataclass(frozen=True)
class Ahead:
    """Must follow, but is left for the next state to read."""

    marker: "Marker"


class Either:
    def __init__(self, *options: "Marker") -> None:
        self.options = options


class _End:
    """The end of the output."""


Marker: TypeAlias = str | Run | Capture | Ahead | Either | _End | tuple["Marker", ...]


def maybe(*marker: Marker) -> Either:
    return Either(marker, ())


END = _End()
GAP = Run(r"[ \t\r\n]", 256, required=False)
BLANKS = Run(r"[ \t]", 16, required=False)
DIGITS = Run("[0-9]", 12)
QUOTE = Run("[\"']", 1)
WORD = Run(r"[\w.\-/:@$]", 256)
LABEL = Run('[^<>"\\n\\ud800-\\udfff]', 256)
NAME = Capture("name", WORD)
ID = Capture("id", Run(r"[\w.\-:]", 256))
KEY = Capture("key", LABEL)
# Where a call's opener ends and its body begins.
BODY = Capture("body")


def loose(text: str) -> Marker:
    """Read what a template writes as `text`, with any whitespace for its newlines and at its edges."""
    parts: list[Marker] = []
    for line in text.strip().split("\n"):
        parts += [GAP, line] if parts else [line]
    return tuple(parts) if text.strip() else ()


def literals(marker: Marker) -> Iterator[str]:
    match marker:
        case str():
            yield marker
        case Capture(marker=inner) | Ahead(marker=inner):
            yield from literals(inner)
        case tuple(parts) | Either(options=parts):
            for part in parts:
                yield from literals(part)


def whole(marker: Marker, spell: Callable[[str], str]) -> str:
    """A regular expression for the marker. `spell` gives a text as the lexer will see it."""
    match marker:
        case str():
            return re.escape(spell(marker))
        case Run():
            return f"{marker.characters}{{{int(marker.required)},{marker.limit}}}+"
        case Capture():
            return f"(?P<{marker.field}>{whole(marker.marker, spell)})"
        case Ahead():
            return f"(?={whole(marker.marker, spell)})"
        case Either():
            return f"(?:{'|'.join(whole(option, spell) for option in marker.options)})"
        case tuple():
            return "".join(whole(part, spell) for part in marker)
    return r"\Z"


def unfinished(marker: Marker, spell: Callable[[str], str]) -> str:
    """A regular expression for text that runs into `MORE` before the marker is decided."""
    return f"(?!{MORE}){_prefix(marker, spell)}(?<={MORE})"


def _prefix(marker: Marker, spell: Callable[[str], str]) -> str:
    match marker:
        case str():
            return "".join(f"(?:{re.escape(character)}|{_HIT_END})" for character in spell(marker))
        case Run():
            short = f"{marker.characters}{{0,{marker.limit - 1}}}+{_HIT_END}"
            return f"(?:{short}|{whole(marker, spell)})"
        case Capture(marker=inner) | Ahead(marker=inner):
            return _prefix(inner, spell)
        case Either():
            return f"(?:{'|'.join(_prefix(option, spell) for option in marker.options)})"
        case tuple():
            return "".join(_prefix(part, spell) for part in marker)
    return _HIT_END


def first_characters(marker: Marker, spell: Callable[[str], str]) -> tuple[set[str], bool]:
    """Expressions for the characters that can begin the marker, and whether it can be empty."""
    match marker:
        case str():
            return ({re.escape(spell(marker)[0])}, False) if marker else (set(), True)
        case Run():
            return {marker.characters}, not marker.required
        case Capture(marker=inner) | Ahead(marker=inner):
            return first_characters(inner, spell)
        case Either():
            found = [first_characters(option, spell) for option in marker.options]
            return set().union(*(first for first, _ in found)), any(empty for _, empty in found)
        case (head, *rest):
            first, empty = first_characters(head, spell)
            later, empty = first_characters(tuple(rest), spell) if empty else (set(), False)
            return first | later, empty
    return set(), True
