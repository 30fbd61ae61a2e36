"""Respells a client's regular expression for Rust's engines, which llguidance and the validator use.

Clients write for Python or JavaScript. Rust refuses some of that (`a{`, `[[]`), reads some otherwise (`\\d`,
`[a&&b]`), and in llguidance has no anchors. So Python's own parser reads the pattern.
"""

import re
import warnings
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from app.grammar.rules import TooLarge, Unenforceable, counts

MAX_PATTERN_LENGTH = 20_000

_ANYTHING = "(?s:.*)"
_SPACES = [(9, 13), (32, 32), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A), (0x2028, 0x2029)]
_SPACES += [(0x202F, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000)]
_CATEGORIES = {"DIGIT": [(48, 57)], "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)], "SPACE": _SPACES}
_UNSUPPORTED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "AT": "a word boundary, or an anchor that is not at its start or end",
}
# What JavaScript has and Python lacks: \p{L}, \u{1F30A}, (?<name>, [^] and the hyphen in [\w-.].
_JAVASCRIPT = re.compile(
    r"\\[pP]\{[\w=]+\}|\\u\{[0-9a-fA-F]{1,6}\}|\(\?<(?=\w)|\[\^\](?!.*\])|\\[dwsDWS]-|\\."
)
# Python's parser is shown each \p{..} as a character of this private plane.
_PROPERTIES = 0x10F000


class Pattern(NamedTuple):
    """A translated regular expression, which matches a whole text.

    If the client's pattern has an `unsupported` feature, that is named here, and `regex` matches more.
    """

    regex: str
    unsupported: str | None


@cache
def translate(pattern: str, *, search: bool) -> Pattern:
    """Translate a client's pattern. With `search` it may match anywhere in the text, as in JSON Schema."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise TooLarge(f"a regular expression may have at most {MAX_PATTERN_LENGTH} characters")
    writer = _Writer()
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = _parser.parse(_JAVASCRIPT.sub(writer.for_python, pattern))
    except (re.error, OverflowError, ValueError) as error:
        raise Unenforceable(f"the regular expression is not valid: {error}") from None
    edge = _ANYTHING if search else ""
    return Pattern(writer.group(parsed, parsed.state.flags, edge, edge), writer.unsupported)


def character_class(ranges: Iterable[tuple[int, int]], *, negated: bool) -> str:
    """The class of these inclusive ranges of code points."""
    return _class([_range(low, high) for low, high in ranges], negated=negated)


def _class(members: list[str], *, negated: bool) -> str:
    if not any(members):
        members, negated = [r"\x00-\x{10ffff}"], not negated
    return ("[^" if negated else "[") + "".join(members) + "]"


def _range(low: int, high: int) -> str:
    """A range as a member of a class. Surrogates are left out, since they are no characters."""
    if 0xD800 <= low <= 0xDFFF:
        low = 0xE000
    if 0xD800 <= high <= 0xDFFF:
        high = 0xD7FF
    if low > high:
        return ""
    ends = dict.fromkeys((chr(low), chr(high)))
    return "-".join(end if end.isalnum() else f"\\x{{{ord(end):x}}}" for end in ends)


class _Writer:
    """Writes a pattern that Python has parsed in Rust's syntax.

    `before` and `after` are what may stand beyond an edge of the pattern, or None away from the edges.
    """

    def __init__(self) -> None:
        self.unsupported: str | None = None
        self._properties: dict[int, str] = {}

    def for_python(self, found: re.Match[str]) -> str:
        """Replace a piece of JavaScript's syntax with one that Python's parser takes."""
        text = found[0]
        if text.startswith((r"\p{", r"\P{")):
            code = _PROPERTIES + len(self._properties)
            self._properties[code] = text
            return chr(code)
        if text.startswith(r"\u{"):
            return f"\\U{int(text[3:-1], 16):08x}"
        if len(text) == 3 and text.endswith("-"):
            return text[:2] + r"\-"
        return {"(?<": "(?P<", "[^]": r"[\s\S]"}.get(text, text)

    def group(self, parsed: Any, flags: int, before: str | None, after: str | None) -> str:
        items = [(operation.name, argument) for operation, argument in parsed]
        while before is not None and items and _is_anchor(items[0], "AT_BEGINNING"):
            before, items = "", items[1:]
        while after is not None and items and _is_anchor(items[-1], "AT_END"):
            after, items = "", items[:-1]
        parts = [
            self._item(*item, flags, before if at == 0 else None, after if at == len(items) - 1 else None)
            for at, item in enumerate(items)
        ]
        case = "i" if flags & re.IGNORECASE else "-i"
        return f"(?{case}:{''.join(parts) if parts else before or after or ''})"

    def _item(self, name: str, argument: Any, flags: int, before: str | None, after: str | None) -> str:
        if name == "SUBPATTERN":
            _, added, removed, body = argument
            return self.group(body, (flags | added) & ~removed, before, after)
        if name == "BRANCH":
            return f"(?:{'|'.join(self.group(option, flags, before, after) for option in argument[1])})"
        return (before or "") + self._inner_item(name, argument, flags) + (after or "")

    def _inner_item(self, name: str, argument: Any, flags: int) -> str:
        match name:
            case "MAX_REPEAT" | "MIN_REPEAT":
                min_count, max_count, body = argument
                return self.group(body, flags, None, None) + counts(int(min_count), int(max_count))
            case "ANY":
                return "(?s:.)" if flags & re.DOTALL else r"[^\n\r]"
            case "LITERAL" | "NOT_LITERAL":
                return _class([self._member("LITERAL", argument)], negated=name == "NOT_LITERAL")
            case "IN":
                members = [self._member(kind.name, each) for kind, each in argument if kind.name != "NEGATE"]
                return _class(members, negated=len(members) < len(argument))
        self.unsupported = _UNSUPPORTED.get(
            name, "a backreference, or a possessive, atomic or conditional group"
        )
        return "" if name in _UNSUPPORTED else _ANYTHING

    def _member(self, name: str, argument: Any) -> str:
        if name == "LITERAL":
            return self._properties.get(argument) or _range(argument, argument)
        if name == "RANGE":
            return _range(*argument)
        ranges = _CATEGORIES[argument.name.rpartition("_")[2]]
        if "_NOT_" in argument.name:
            gaps = pairwise([(-1, -1), *ranges, (0x110000, 0x110000)])
            ranges = [(below + 1, above - 1) for (_, below), (above, _) in gaps]
        return "".join(_range(*each) for each in ranges)


def _is_anchor(item: tuple[str, Any], kind: str) -> bool:
    return item[0] == "AT" and item[1].name.startswith(kind)
