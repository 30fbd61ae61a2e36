"""Strings, numbers, booleans and null, as JSON and Python spell them and as models misspell them."""

import math
import re
from collections.abc import Callable

from parsers.arguments.base_reader import Shortcut, escape

LITERALS = {
    "true": "true",
    "false": "false",
    "null": "null",
    "True": "true",
    "False": "false",
    "None": "null",
}
# Longer numbers overflow a float, and JSON libraries refuse them.
MAX_SCALAR_LENGTH = 300
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_NUMBER_START = re.compile(r"-?((0|[1-9][0-9]*)(\.|(\.[0-9]+)?([eE][+-]?[0-9]*)?))?")
_LOOSE_NUMBER = re.compile(r"[+-]?((0|[1-9](_?[0-9])*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")

_ORDINARY_RUN = re.compile(r"""[^"'\\\x00-\x1f]+""")
_VALID_JSON_RUN = re.compile(r"""(?:[^"\\\x00-\x1f]|\\["\\/bfnrt])+""")
_SPACE = re.compile(r"[ \t\r\n]{0,64}")
_HEX = "[0-9a-fA-F]"
_JSON_ESCAPE = re.compile(
    rf"""\\(?:["\\/bfnrt]|u(?![dD][89a-fA-F]){_HEX}{{4}}|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"""
)
_LONE_SURROGATE = re.compile(rf"\\u{_HEX}{{4}}")
_PYTHON_ESCAPE = re.compile(rf"\\(?:[av\n]|x{_HEX}{{2}}|U00(?:0{_HEX}|10){_HEX}{{4}}|[0-3][0-7]{{2}}|0)")
_UNFINISHED_ESCAPE = re.compile(
    rf"\\(?:x{_HEX}?|U{_HEX}{{0,7}}|[0-3][0-7]?|u{_HEX}{{0,3}}|u[dD][89abAB]{_HEX}{{2}}(?:\\(?:u{_HEX}{{0,3}})?)?)?\Z"
)
_NEXT_KEY = re.compile(r"(\w{1,64})(=|\Z)")
_SURROGATE = re.compile("[\ud800-\udfff]")


class StringReader:
    """Reads the rest of a string after its opening `quote`. The caller writes the quotes of the JSON.

    Where `followers` are given, a quote ends the string only before one of them, so that a quote which the
    model forgot to escape stays text.
    """

    done = False
    has_bad_escapes = False
    holds_own_quote = False
    # Where set, a quote also ends the string before `KEY=`, for a key that this accepts.
    is_key: Callable[[str], bool] | None = None

    def __init__(self, out: list[str], quote: str, followers: str, *, python: bool, raw: bool) -> None:
        self._out = out
        self.quote = quote
        self._followers = followers
        self._python = python or quote[0] == "'"
        self._raw = raw
        self._run = _ORDINARY_RUN if self._python else _VALID_JSON_RUN
        self.shortcut: Shortcut = _if_ordinary if self._python else _if_valid_json

    def read(self, text: str, at: int, *, final: bool) -> int:
        """Read from `at`, and return where it stopped: at the end, or before text that is still undecided."""
        while at < len(text) and not self.done:
            if run := self._run.match(text, at):
                self._out.append(run[0])
                after = run.end()
            elif text[at] == "\\":
                after = self._escape(text, at, final)
            elif text[at] == self.quote[0]:
                after = self._quote(text, at, final)
            else:
                self.has_bad_escapes |= not self._python
                after = self._as_text(text, at, 1)
            if after == at:
                break
            at = after
        return at

    def _as_text(self, text: str, at: int, length: int) -> int:
        self._out.append(escape(text[at : at + length]))
        return at + length

    def _quote(self, text: str, at: int, final: bool) -> int:
        """Read a quote, which ends the string or is its text. Return `at` while that is undecided."""
        after = at + len(self.quote)
        if not text.startswith(self.quote, at):
            if not final and self.quote.startswith(text[at:after]):
                return at  # It may yet become a triple quote.
            return self._as_text(text, at, 1)
        if self._followers and len(self.quote) == 1:
            space = _SPACE.match(text, after)
            assert space
            following = text[space.end() : space.end() + 1]
            if not following and not final:
                return at
            key = self.is_key and _NEXT_KEY.match(text, space.end())
            if key and not key[2] and not final:
                return at
            # A key, or space and a quote, begin the next item after a forgotten comma.
            is_key = key and key[2] and self.is_key and self.is_key(key[1])
            begins_item = is_key or (space[0] and following == self.quote)
            if following not in self._followers + " \t\r\n" and not begins_item:
                self.holds_own_quote = True
                return self._as_text(text, at, 1)
        self.done = True
        return after

    def _escape(self, text: str, at: int, final: bool) -> int:
        """Read an escape, or a backslash that begins none. Return `at` while that is undecided."""
        if not final and _UNFINISHED_ESCAPE.match(text, at):
            return at
        if self._raw:
            return self._as_text(text, at, 2)
        if found := _JSON_ESCAPE.match(text, at):
            self._out.append(found[0])
            return found.end()
        if self._python and (found := _PYTHON_ESCAPE.match(text, at)):
            self._out.append(escape(without_surrogates(found[0].encode().decode("unicode_escape"))))
            return found.end()
        self.has_bad_escapes |= not self._python
        if found := _LONE_SURROGATE.match(text, at):
            self._out.append("\ufffd")
            return found.end()
        if text.startswith("\\'", at):
            return self._as_text(text, at + 1, 1)
        return self._as_text(text, at, 1)


def number(text: str) -> str | None:
    """The JSON for `text`, if it is a finite number. A leading zero marks a code, not a number."""
    if len(text) > MAX_SCALAR_LENGTH or not _LOOSE_NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        return None
    if _JSON_NUMBER.fullmatch(text):
        return text
    if set(text) & set(".eE"):
        return repr(float(text))
    return repr(int(text))


def unfinished_value(text: str) -> str:
    """The start of a JSON value for a word that was cut off: itself if it can be, or else an open string."""
    word = text.strip()
    may_be_literal = any(literal.startswith(word) for literal in LITERALS.values())
    if may_be_literal or (len(word) <= MAX_SCALAR_LENGTH and _NUMBER_START.fullmatch(word)):
        return word
    return '"' + escape(text)


def without_surrogates(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def _if_ordinary(text: str) -> str | None:
    if _ORDINARY_RUN.fullmatch(text):
        return text
    return None


def _if_valid_json(text: str) -> str | None:
    if _VALID_JSON_RUN.fullmatch(text):
        return text
    return None
