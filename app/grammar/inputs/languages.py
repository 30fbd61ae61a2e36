"""A set of texts, as a graph of operations on characters."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TypeAlias

from app.grammar.regexes import character_class
from app.grammar.rules import literal, matches_something

ASCII = frozenset(map(chr, range(128)))
BEYOND_ASCII = r"[^\x00-\x7f]"

_CONTROLS = frozenset(map(chr, range(32)))
_SHORT_ESCAPES = {"\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", '"': '"'}
_HEX = "0123456789abcdef"
# The digits that each place may have in the escape of a character beyond ASCII, unless it takes two.
_CODES = [
    ("0", "0", _HEX[8:], _HEX),
    ("0", _HEX[1:], _HEX, _HEX),
    ("123456789abcef", _HEX, _HEX, _HEX),
    ("d", _HEX[:8], _HEX, _HEX),
]
_SURROGATES = ("d", "89ab", _HEX, _HEX), ("d", "cdef", _HEX, _HEX)


@dataclass(frozen=True)
class Characters:
    """Any one of the `listed` characters, or of `others`: a class in Rust's syntax, which holds no ASCII."""

    listed: frozenset[str]
    others: str = ""
    others_ignore_case: bool = False

    @cached_property
    def regex(self) -> str:
        ranges: list[tuple[int, int]] = []
        for code in sorted(map(ord, self.listed)):
            low = ranges.pop()[0] if ranges and ranges[-1][1] == code - 1 else code
            ranges.append((low, code))
        others = f"(?i:{self.others})" if self.others_ignore_case else self.others
        return character_class(ranges, negated=False) + (f"|{others}" if self.others else "")

    def holds(self, character: str) -> bool:
        if character.isascii() or not self.others:
            return character in self.listed
        return matches_something(f"/{self.regex}/u & {literal(character)}")


@dataclass(frozen=True, eq=False)
class Concatenation:
    parts: tuple["Language", ...]


@dataclass(frozen=True, eq=False)
class Union:
    options: tuple["Language", ...]


@dataclass(frozen=True, eq=False)
class Repetition:
    body: "Language"
    min_count: int = 0
    max_count: int | None = None


@dataclass(frozen=True, eq=False)
class Intersection:
    terms: tuple["Language", ...]


@dataclass(frozen=True, eq=False)
class Complement:
    body: "Language"


@dataclass(frozen=True, eq=False)
class Lexeme:
    """A terminal, where it stands in a rule."""

    body: "Language"


@dataclass(eq=False, repr=False)
class Recursion:
    """A rule, where it stands within itself."""

    body: "Language"


Language: TypeAlias = (
    Characters | Concatenation | Union | Repetition | Intersection | Complement | Lexeme | Recursion
)

EMPTY = Concatenation(())
NOTHING = Union(())
ANY_CHARACTER = Characters(ASCII, BEYOND_ASCII)
EVERY_TEXT = Repetition(ANY_CHARACTER)


@cache
def any_of(characters: str) -> Characters:
    return Characters(frozenset(characters))


def concatenation(*parts: Language) -> Language:
    if NOTHING in parts:
        return NOTHING
    parts = tuple(part for part in parts if part is not EMPTY) or (EMPTY,)
    return parts[0] if len(parts) == 1 else Concatenation(parts)


def union(*options: Language) -> Language:
    options = tuple(option for option in options if option is not NOTHING) or (NOTHING,)
    return options[0] if len(options) == 1 else Union(options)


def parts_of(language: Language) -> Counter[Language]:
    """The language and all that is in it, with the number of places where each stands."""
    places, waiting = Counter[Language](), [language]
    while waiting:
        part = waiting.pop()
        places[part] += 1
        match part if places[part] == 1 else None:
            case Concatenation(parts) | Union(parts) | Intersection(parts):
                waiting += parts
            case Repetition(body) | Lexeme(body) | Recursion(body):
                waiting.append(body)
            case Complement():
                waiting.append(EVERY_TEXT)
    return places


@cache
def _classes_in(language: Language) -> list[Characters]:
    return [part for part in parts_of(language) if isinstance(part, Characters)]


def may_hold(language: Language, text: str) -> bool:
    """Whether the language has each of the text's characters."""
    return all(any(each.holds(character) for each in _classes_in(language)) for character in set(text))


def names_rare_control(language: Language) -> bool:
    """Whether it asks for a control character whose only escape is its code, not merely allows one."""
    rare = _CONTROLS - _SHORT_ESCAPES.keys()
    return any(not each.others and each.listed & rare for each in _classes_in(language))


@cache
def has_empty_text(language: Language) -> bool:
    """Whether a terminal matches the empty text."""
    match language:
        case Concatenation(parts) | Intersection(parts):
            return all(map(has_empty_text, parts))
        case Union(options):
            return any(map(has_empty_text, options))
        case Repetition(body, min_count):
            return not min_count or has_empty_text(body)
        case Complement(body):
            return not has_empty_text(body)
    return False


@cache
def first_characters(language: Language) -> frozenset[str]:
    """The characters with which a terminal may begin. `BEYOND_ASCII` stands for any such."""
    match language:
        case Characters(listed, others):
            return listed & ASCII | {BEYOND_ASCII} if others or listed - ASCII else listed
        case Concatenation(parts):
            last = next((at for at, part in enumerate(parts) if not has_empty_text(part)), len(parts))
            return frozenset[str]().union(*map(first_characters, parts[: last + 1]))
        case Union(parts) | Intersection(parts):
            return frozenset[str]().union(*map(first_characters, parts))
        case Repetition(body):
            return first_characters(body)
    return first_characters(ANY_CHARACTER)


@cache
def after(language: Language, character: str) -> Language:
    """What follows the character, in those of a terminal's texts that begin with it: its derivative."""
    match language:
        case Characters():
            return EMPTY if language.holds(character) else NOTHING
        case Concatenation(parts):
            options = []
            for at, part in enumerate(parts):
                if (rest := after(part, character)) is not NOTHING:
                    options.append(concatenation(rest, *parts[at + 1 :]))
                if not has_empty_text(part):
                    break
            return union(*options)
        case Union(options):
            return union(*(after(option, character) for option in options))
        case Repetition(body, min_count, max_count) if max_count != 0:
            others = Repetition(body, max(min_count - 1, 0), max_count and max_count - 1)
            return concatenation(after(body, character), others)
        case Intersection(terms):
            rests = tuple(after(term, character) for term in terms)
            return NOTHING if NOTHING in rests else Intersection(rests)
        case Complement(body):
            return Complement(after(body, character))
    return NOTHING


@cache
def escaped(language: Language, quote: str) -> Language:
    """The texts as they may be written in a string of JSON or Python. With no `quote`, they are bare."""
    match language:
        case Characters() if quote:
            return _spellings(language, quote, needless=True)
        case Concatenation(parts):
            return concatenation(*(escaped(part, quote) for part in parts))
        case Union(options):
            return union(*(escaped(option, quote) for option in options))
        case Repetition(body, min_count, max_count):
            return Repetition(escaped(body, quote), min_count, max_count)
        case Intersection(terms):
            return Intersection(tuple(escaped(term, quote) for term in terms))
        case Complement(body) if quote:
            # A needless escape that the body lacks would get around it.
            every_text = Repetition(_spellings(ANY_CHARACTER, quote, needless=False))
            return Intersection((every_text, Complement(escaped(body, quote))))
        case Lexeme(body):
            return escaped(body, quote)
    return language


def _spellings(characters: Characters, quote: str, *, needless: bool) -> Language:
    """The ways to write one of the characters in a string.

    `needless` escapes are there where that is cheap: not for the ASCII of fixed text, and for `others` only
    if those are all there are.
    """
    listed, others = characters.listed, characters.others
    in_escapes = listed & {*_CONTROLS, quote, "\\"}
    plain = Characters(listed - in_escapes, others, characters.others_ignore_case)
    if needless and (others or len(listed) > 2):
        in_escapes = listed & ASCII
    short = _SHORT_ESCAPES | {quote: quote}
    letters = "".join(short[each] for each in in_escapes if each in short)
    options = [concatenation(any_of("\\"), any_of(letters))] if letters else []
    seconds = defaultdict[str, str](str)
    for code in sorted(map(ord, in_escapes)):
        seconds[_HEX[code // 16]] += _HEX[code % 16]
    options += [_escape("0", "0", *digits) for digits in seconds.items()]
    for each in sorted(listed - ASCII) if needless else ():
        options.append(concatenation(*(_escape(*code) for code in json.dumps(each)[3:-1].split(r"\u"))))
    if needless and others == BEYOND_ASCII:
        options += [_escape(*code) for code in _CODES]
        options.append(concatenation(*(_escape(*code) for code in _SURROGATES)))
    return union(plain if plain.listed or others else NOTHING, *options)


@cache
def _escape(*places: str) -> Language:
    """An escape by a character's code, with the digits that each place may have."""
    return concatenation(any_of("\\"), any_of("u"), *(any_of(each + each.upper()) for each in places))
