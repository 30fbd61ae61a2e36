"""Reads a regular expression in Rust's syntax, which llguidance has found valid.

What a class holds is asked of llguidance, so `\\w`, `\\p{Greek}` and `[a-z&&[^x]]` mean what they do there.
"""

import re
from functools import cache

from app.grammar.inputs.languages import (
    ANY_CHARACTER,
    ASCII,
    BEYOND_ASCII,
    EMPTY,
    Characters,
    Language,
    Repetition,
    any_of,
    concatenation,
    union,
)
from app.grammar.rules import Unenforceable, first_bytes

_GROUP = re.compile(r"\((?:\?P?<[^>]*>|\?([a-zA-Z]*)-?([a-zA-Z]*)([:)]))?")
_COUNT = re.compile(r"[*+?]|\{\s*(\d+)\s*(,?)\s*(\d*)\s*\}")
_ESCAPE = re.compile(r"\\(?:[xuUpP]\{[^}#]*\}|x\w{2}|u\w{4}|U\w{8}|[pP]\w|.)", re.DOTALL)
_CLASS_OPENER = re.compile(r"\[\^?\]?")
_SPACE_OR_COMMENT = re.compile(r"(?:\s|#[^\n]*)*")
_SLASH_OR_ESCAPE = re.compile(r"/|\\.", re.DOTALL)
_IN_LARK = {"/": r"\/", "\\\n": r"\n"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_SPACED = "it has a space or a comment inside an escape, a count or the opener of a group"
_NAMED = {"a": "\a", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}


def read_regex(pattern: str, flags: str = "") -> Language:
    """The texts that match the whole pattern."""
    return _Reader(pattern).options({"u", *flags})


def between_slashes(pattern: str) -> str:
    """The pattern as it is written in Lark. llguidance's own conversion loses the line breaks of `(?x)`."""
    return f"/{_SLASH_OR_ESCAPE.sub(lambda found: _IN_LARK.get(found[0], found[0]), pattern or '()')}/"


def read_text(text: str, *, ignore_case: bool) -> Language:
    """The language of one text."""
    return concatenation(*(_literal(each, {"u", "i"} if ignore_case else set()) for each in text))


class _Reader:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._at = 0

    def options(self, flags: set[str]) -> Language:
        """Read to the end of a group. A `(?i)` in it changes its `flags` from there on."""
        options: list[list[Language]] = [[]]
        while (next_character := self._peek(flags)) not in ("", ")"):
            if next_character == "|":
                self._at += 1
                options.append([])
            elif options[-1] and (count := self._take(_COUNT)):
                options[-1].append(Repetition(options[-1].pop(), *_counts(count)))
                # Laziness changes nothing about a whole match.
                self._at += self._pattern.startswith("?", self._at)
            else:
                options[-1].append(self._atom(flags))
        self._at += 1
        return union(*(concatenation(*parts) for parts in options))

    def _atom(self, flags: set[str]) -> Language:
        if group := self._take(_GROUP):
            changed = (flags | set(group[1] or "")) - set(group[2] or "")
            if group[3] != ")":
                return self.options(changed)
            flags.clear()
            flags |= changed
            return EMPTY
        if escape := self._take(_ESCAPE):
            return _escaped(escape[0], flags)
        if self._peek(flags) == "[":
            return _members(self._class(flags), flags)
        found = self._pattern[self._at]
        self._at += 1
        if found in "?*+{":
            raise Unenforceable(_SPACED)
        if found == ".":
            line_ends = "" if "s" in flags else "\r\n" if "R" in flags else "\n"
            return Characters(ASCII - set(line_ends), BEYOND_ASCII)
        # llguidance takes an anchor only at an edge, where it says nothing.
        return EMPTY if found in "^$" else _literal(found, flags)

    def _class(self, flags: set[str]) -> str:
        """Read a class in brackets, and give its text without what `(?x)` ignores."""
        parts, depth = [], 0
        while found := self._peek(flags):
            if piece := self._take(_CLASS_OPENER) or self._take(_ESCAPE):
                depth += found == "["
                parts.append(piece[0])
                continue
            self._at += 1
            depth -= found == "]"
            parts.append(found)
            if not depth:
                return "".join(parts)
        raise Unenforceable("a character class is not closed")

    def _peek(self, flags: set[str]) -> str:
        if "x" in flags:
            self._take(_SPACE_OR_COMMENT)
        return self._pattern[self._at : self._at + 1]

    def _take(self, piece: re.Pattern[str]) -> re.Match[str] | None:
        if found := piece.match(self._pattern, self._at):
            self._at = found.end()
        return found


def _counts(count: re.Match[str]) -> tuple[int, int | None]:
    if count[0] in _COUNTS:
        return _COUNTS[count[0]]
    low, comma, high = count.groups()
    return int(low), int(high or low) if high or not comma else None


def _escaped(escape: str, flags: set[str]) -> Language:
    kind = escape[1]
    if kind in "xuUpP" and len(escape) == 2:
        raise Unenforceable(_SPACED)
    if kind in "Az":
        return EMPTY
    if kind in "dDsSwWpP":
        return _members(f"[{escape}]", flags)
    if kind in "xuU":
        return _literal(chr(int("".join(escape[2:].strip("{}").split()), 16)), flags)
    return _literal(_NAMED.get(kind, kind), flags)


def _literal(text: str, flags: set[str]) -> Characters:
    if "i" not in flags or text.lower() == text.upper():
        return any_of(text)
    if text.isascii():
        return any_of(text.lower() + text.upper())
    return _members(f"[{text}]", flags)


def _members(class_text: str, flags: set[str]) -> Characters:
    return _asked(between_slashes(class_text)[1:-1], ignore_case="i" in flags, is_unicode="u" in flags)


@cache
def _asked(class_text: str, *, ignore_case: bool, is_unicode: bool) -> Characters:
    flags = "i" * ignore_case + "u" * is_unicode
    firsts = first_bytes(f"/{class_text}/{flags}")
    listed = ASCII.intersection(map(chr, firsts))
    if len(listed) == len(firsts):
        return Characters(listed)
    if not first_bytes(f"/[{BEYOND_ASCII}--{class_text}]/{flags}"):
        return Characters(listed, ANY_CHARACTER.others)
    return Characters(listed, f"[{class_text}&&{BEYOND_ASCII}]", ignore_case)
