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
    return f"[{''.join(_spell(low) + (f'-{_spell(high)}' if high > low else '') for low, high in ranges)}]"


_HEX = "[0-9a-fA-F]"
_U = r'"\\u"'
_SHORT = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f", "\\": "\\", '"': '"'}
_BEYOND_ASCII = (
    f'{_U} "00" [89a-fA-F] {_HEX}',
    f'{_U} "0" [1-9a-fA-F] {_HEX} {_HEX}',
    f"{_U} [1-9a-cefA-CEF] {_HEX} {_HEX} {_HEX}",
    f"{_U} [dD] [0-7] {_HEX} {_HEX}",
    f"{_U} [dD] [89abAB] {_HEX} {_HEX} {_U} [dD] [c-fC-F] {_HEX} {_HEX}",
)
# A numeric escape is allowed where all the characters of its range are. Surrogates come in pairs.
_NUMERIC = [
    ((0, 0x1F), f'{_U} "00" [01] {_HEX}'),
    ((0x20, 0x7F), f'{_U} "00" [2-7] {_HEX}'),
    *(((0x80, _LAST), escape) for escape in _BEYOND_ASCII),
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

    def escapes(self, ranges: Ranges) -> list[str]:
        """The escapes that spell any of these characters, in EBNF."""
        if not self.quote:
            return []
        short = _SHORT | ({"/": "/"} if self.quote == '"' else {self.quote: self.quote})
        letters = [letter for c, letter in short.items() if any(a <= ord(c) <= b for a, b in ranges)]
        escapes = [rf'"\\" {character_class(ranges_of(letters))}'] * bool(letters)
        return escapes + [escape for span, escape in _NUMERIC if not without([span], ranges)]


def quoted(quote: str, avoided: str = "") -> Alphabet:
    return Alphabet("".join(map(chr, range(32))) + "\\" + quote, quote, avoided)


RAW = Alphabet()
