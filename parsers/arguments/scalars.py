"""Numbers, booleans and null, as JSON and Python spell them."""

import math
import re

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
_STRICT = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_LOOSE = re.compile(r"[+-]?((0|[1-9](_?[0-9])*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def number(text: str) -> str | None:
    """`text` as a JSON number, if it is a finite one. A leading zero marks a code, not a number."""
    if len(text) > LONGEST or not _LOOSE.fullmatch(text) or not math.isfinite(float(text)):
        return None
    if _STRICT.fullmatch(text):
        return text
    if set(text) & set(".eE"):
        return repr(float(text))
    return repr(int(text))
