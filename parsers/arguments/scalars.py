"""Numbers, booleans and null, as JSON and Python spell them."""

import math
import re

from parsers.arguments.reader import escape

LITERALS = {
    "true": "true",
    "false": "false",
    "null": "null",
    "True": "true",
    "False": "false",
    "None": "null",
}
# Longer numbers overflow a float, and JSON libraries refuse them.
LONGEST = 300
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_START = re.compile(r"-?((0|[1-9][0-9]*)(\.|(\.[0-9]+)?([eE][+-]?[0-9]*)?))?")
_LOOSE = re.compile(r"[+-]?((0|[1-9](_?[0-9])*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def number(text: str) -> str | None:
    """`text` as a JSON number, if it is a finite one. A leading zero marks a code, not a number."""
    if len(text) > LONGEST or not _LOOSE.fullmatch(text) or not math.isfinite(float(text)):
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
    if may_be_literal or (len(word) <= LONGEST and _START.fullmatch(word)):
        return word
    return '"' + escape(text)
