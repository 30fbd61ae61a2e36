"""Sets of characters, and how a string spells them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from app.engine.grammar import SEAL

# Inclusive ranges of code points.
Ranges: TypeAlias = list[tuple[int, int]]

_LAST = 0x10FFFF
EVERYTHING: Ranges = [(0, _LAST)]
_NEVER: Ranges = [(0, 0), (SEAL[0], SEAL[0]), (0xD800, 0xDFFF)]


def ranges_of(characters: Iterable[str]) -> Ranges:
    return [(ord(character), ord(character)) for character in characters]


def complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        gaps.append((start, low - 1))
        start = max(start, high + 1)
    return [(low, high) for low, high in (*gaps, (start, _LAST)) if low <= high]


def without(ranges: Ranges, removed: Ranges) -> Ranges:
    return complement(complement(ranges) + removed)


def is_wide(ranges: Ranges) -> bool:
    """Whether much of a vocabulary can be spelled with these characters."""
    return all(any(low <= code <= high for low, high in ranges) for code in b"aenst")


def _spell(code: int) -> str:
    character = chr(code)
    return character if character.isalnum() or code > 0x7F else f"\\u{code:04x}"


def character_class(ranges: Ranges) -> str:
    """A class that both xgrammar's EBNF and its regular expressions read."""
    return f"[{''.join(_spell(low) + (f'-{_spell(high)}' if high > low else '') for low, high in ranges)}]"


def text_regex(text: str) -> str:
    return "".join(character_class(ranges_of(character)) for character in text)


_HEX = "[0-9a-fA-F]"
_SHORT = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f", "\\": "\\", '"': '"'}
# A numeric escape is allowed where all the characters that it can spell are. Surrogates come in pairs.
_NUMERIC: list[tuple[Ranges, str]] = [
    ([(0, 0x1F)], f"u00[01]{_HEX}"),
    ([(0x20, 0x7F)], f"u00[2-7]{_HEX}"),
    ([(0x80, _LAST)], f"u(00[89a-fA-F]|0[1-9a-fA-F]{_HEX}|[1-9a-cefA-CEF]{_HEX}{{2}}|[dD][0-7]{_HEX}){_HEX}"),
    ([(0x80, _LAST)], rf"u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"),
]


@dataclass(frozen=True)
class Alphabet:
    """The `reserved` characters can't stand as they are. A string within a `quote` has JSON's escapes.

    The `avoided` ones are written only where nothing else will do.
    """

    reserved: str = ""
    quote: str = ""
    avoided: str = ""

    def plain(self, ranges: Ranges) -> Ranges:
        allowed = without(ranges, _NEVER + ranges_of(self.reserved))
        return without(allowed, ranges_of(self.avoided)) or allowed

    def escapes(self, ranges: Ranges) -> str:
        """An expression for the escapes that spell any of these characters. Empty if there are none."""
        if not self.quote:
            return ""
        short = _SHORT | ({"/": "/"} if self.quote == '"' else {self.quote: self.quote})
        letters = [letter for c, letter in short.items() if any(a <= ord(c) <= b for a, b in ranges)]
        options = [character_class(ranges_of(letters))] * bool(letters)
        options += [escape for spelled, escape in _NUMERIC if not without(spelled, ranges)]
        return rf"\\({'|'.join(options)})" if options else ""


def quoted(quote: str, avoided: str = "") -> Alphabet:
    return Alphabet("".join(map(chr, range(32))) + "\\" + quote, quote, avoided)


RAW = Alphabet()
