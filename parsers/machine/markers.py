"""Markers: short patterns of bounded length that can tell when they need more text.

A marker is a text, which stands for itself, a tuple of markers in a row, or one of the classes below.
`("<use", GAP, NAME, maybe("/"), ">")` reads `<use tide>` and `<use tide/>`, and captures `tide` as `name`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

# Text arrives in pieces, so at `</thi` the lexer needs a third answer besides "a marker" and "none": "too
# early to say". Python's regular expressions have no partial match, so we make one. While the output may go
# on, the lexer's input ends with `MORE`, a surrogate, which decoded text never holds. Each marker gets a
# second expression, `unfinished`, in which every element may match `MORE` in its own place. A match that
# takes in `MORE` has run out of text, and the machine waits. At the end of the output `MORE` is left off,
# which decides everything. Runs have a limit, so the text that waits is short.
MORE = "\udffd"
# For a character class: the sentinels of the tokens that are only a part of a tag. See `Scanner`.
PART_SENTINELS = "\\udc00-\\udeff"
# At `MORE` or past it. The bare end must not match, or a marker would fail there in countless ways.
_HIT_END = f"{MORE}?+(?<={MORE})"


@dataclass(frozen=True)
class Run:
    """As many characters of one regular-expression class as there are, up to `limit`."""

    characters: str
    limit: int
    required: bool = True


@dataclass(frozen=True)
class Capture:
    """A marker whose text is kept under `field`, for the conditions and actions of its rule."""

    field: str
    marker: "Marker" = ()


@dataclass(frozen=True)
class Ahead:
    """A marker that must follow, but is left for the next state to read."""

    marker: "Marker"


@dataclass(frozen=True, init=False)
class Either:
    """The first of the options that fits."""

    options: tuple["Marker", ...]

    def __init__(self, *options: "Marker") -> None:
        object.__setattr__(self, "options", options)


@dataclass(frozen=True)
class Repeat:
    """The marker up to `limit` times, or not at all. Only repairs use it: budgets and grammars can't."""

    marker: "Marker"
    limit: int


class _End:
    """The type of `END`, the marker for the end of the output."""

    def __reduce__(self) -> str:
        """Unpickle as `END` itself, so that a family from another process has the same one."""
        return "END"


Marker: TypeAlias = str | Run | Capture | Ahead | Either | Repeat | _End | tuple["Marker", ...]


def maybe(*marker: Marker) -> Either:
    """The markers in a row, or nothing."""
    return Either(marker, ())


END = _End()
GAP = Run(r"[ \t\r\n]", 256, required=False)
BLANKS = Run(r"[ \t]", 16, required=False)
DIGITS = Run("[0-9]", 12)
# Between a key and its value. Models write one for the other.
COLON = Run("[:=]", 1)
QUOTE = Run("[\"']", 1)
WORD = Run(r"[\w.\-/:@$]", 256)
LABEL = Run('[^<>"\\n\\ud800-\\udfff]', 256)
NAME = Capture("name", WORD)
ID = Capture("id", Run(r"[\w.\-:]", 256))
KEY = Capture("key", LABEL)
# Where a call's opener ends and its body begins.
BODY = Capture("body")


def loose(text: str) -> Marker:
    """The marker for what a template writes as `text`, with any whitespace for its newlines."""
    if not text.strip():
        return ()
    parts: list[Marker] = []
    for line in text.strip().split("\n"):
        parts += [GAP, line]
    return tuple(parts[1:])


def literals(marker: Marker) -> Iterator[str]:
    """The fixed texts in a marker."""
    match marker:
        case str():
            yield marker
        case Capture(marker=inner) | Ahead(marker=inner) | Repeat(marker=inner):
            yield from literals(inner)
        case tuple(parts) | Either(options=parts):
            for part in parts:
                yield from literals(part)


def uncaptured(marker: Marker) -> Marker:
    """The marker without its fields, since one marker can't capture a field twice."""
    match marker:
        case Capture():
            return uncaptured(marker.marker)
        case Ahead():
            return Ahead(uncaptured(marker.marker))
        case Either():
            return Either(*map(uncaptured, marker.options))
        case tuple():
            return tuple(map(uncaptured, marker))
    return marker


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
        case Repeat():
            return f"(?:{whole(marker.marker, spell)}){{0,{marker.limit}}}"
        case tuple():
            return "".join(whole(part, spell) for part in marker)
    return r"\Z"


def unfinished(marker: Marker, spell: Callable[[str], str]) -> str:
    """A regular expression for text that runs into `MORE` before the marker is decided."""
    return f"(?!{MORE}){_prefix(marker, spell, is_last=True)}(?<={MORE})"


def _prefix(marker: Marker, spell: Callable[[str], str], *, is_last: bool) -> str:
    """A regular expression for the marker, or for a start of it and then the end of the text."""
    match marker:
        case str():
            return _text_prefix(spell(marker))
        case Run():
            short = f"{marker.characters}{{0,{marker.limit - 1}}}+{_HIT_END}"
            return f"(?:{short}|{whole(marker, spell)})"
        case Ahead() if not is_last:
            # Unless it runs into the end, what comes after it reads the same text again.
            undecided = f"{_prefix(marker.marker, spell, is_last=True)}(?<={MORE})"
            return f"(?:{undecided}|{whole(uncaptured(marker), spell)})"
        case Capture(marker=inner) | Ahead(marker=inner):
            return _prefix(inner, spell, is_last=is_last)
        case Either():
            return f"(?:{'|'.join(_prefix(option, spell, is_last=is_last) for option in marker.options)})"
        case Repeat():
            return f"(?:{_prefix(marker.marker, spell, is_last=False)}){{0,{marker.limit}}}"
        case tuple():
            places = enumerate(marker, start=1)
            return "".join(_prefix(part, spell, is_last=is_last and at == len(marker)) for at, part in places)
    return _HIT_END


def _text_prefix(text: str) -> str:
    """A regular expression for all of the text, or for a start of it and then the end."""
    if not text:
        return ""
    starts = ""
    for character in reversed(text[:-1]):
        starts = f"(?:{re.escape(character)}{starts})?+"
    return f"(?:{re.escape(text)}|{starts}{_HIT_END})"


def first_characters(marker: Marker, spell: Callable[[str], str]) -> tuple[set[str], bool]:
    """Expressions for the characters that can begin the marker, and whether it can be empty."""
    match marker:
        case str() if marker:
            return {re.escape(spell(marker)[0])}, False
        case Run():
            return {marker.characters}, not marker.required
        case Capture(marker=inner) | Ahead(marker=inner):
            return first_characters(inner, spell)
        case Either():
            found = [first_characters(option, spell) for option in marker.options]
            return set().union(*(first for first, _ in found)), any(empty for _, empty in found)
        case Repeat():
            return first_characters(marker.marker, spell)[0], True
        case (head, *rest):
            first, empty = first_characters(head, spell)
            if not empty:
                return first, False
            later, empty = first_characters(tuple(rest), spell)
            return first | later, empty
    return set(), True
