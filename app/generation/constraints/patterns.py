"""Reads regular expressions, with Python's own parser, and refuses what no grammar can enforce."""

import re
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from app.generation.constraints.automata import Item
from app.generation.constraints.characters import (
    EVERYTHING,
    Ranges,
    complement,
    ranges_of,
)
from app.generation.constraints.rules import (
    ENDLESS,
    Unenforceable,
    check_repeats,
)

LONGEST = 20_000
_ANYTHING: Item = ("REPEAT", (0, None, [("SET", EVERYTHING)]))
_SPACES = ranges_of(" \t\n\r\f\v\xa0\u1680\u2028\u2029\u202f\u205f\u3000") + [(0x2000, 0x200A)]  # noqa: RUF005
_CATEGORIES = {"DIGIT": [(48, 57)], "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)], "SPACE": _SPACES}
_FEATURES = {"ASSERT": "a lookahead or lookbehind", "ASSERT_NOT": "a lookahead or lookbehind"}
_FEATURES |= {"GROUPREF": "a backreference", "AT": "a word boundary"}


class BadPattern(Unenforceable):
    pass


def parse(pattern: str, search: bool = False) -> list[Item]:
    """With `search` the pattern may match anywhere in the text, as in JSON Schema."""
    if len(pattern) > LONGEST:
        raise Unenforceable(f"a regular expression may have at most {LONGEST} characters")
    try:
        parsed = _parser.parse(re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", pattern))
    except (re.error, OverflowError) as error:
        raise BadPattern(f"the regular expression is not valid: {error}") from None
    items = _simplify(parsed, parsed.state.flags)
    items, starts = _unanchor(items, "START", 0)
    items, ends = _unanchor(items, "END", -1)
    if _has_anchor(items):
        raise BadPattern("the regular expression has an anchor that is not at its start or end")
    return [_ANYTHING] * (search and not starts) + items + [_ANYTHING] * (search and not ends)


def any_text() -> list[Item]:
    return [_ANYTHING]


def _simplify(parsed: Any, flags: int) -> list[Item]:
    """Leaves only SET, REPEAT, BRANCH and the two anchors."""
    if flags & re.IGNORECASE:
        raise BadPattern("the regular expression ignores case, which a grammar can't")
    items: list[Item] = []
    for operation, argument in parsed:
        match operation.name:
            case "SUBPATTERN":
                items += _simplify(argument[3], flags | argument[1])
            case "BRANCH":
                items.append(("BRANCH", [_simplify(option, flags) for option in argument[1]]))
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = argument
                items.append(
                    ("REPEAT", (int(least), most if most < ENDLESS else None, _simplify(body, flags)))
                )
            case "AT" if "BOUNDARY" not in argument.name:
                items.append(("START" if "BEGINNING" in argument.name else "END", None))
            case "ANY":
                items.append(("SET", EVERYTHING if flags & re.DOTALL else complement(ranges_of("\n\r"))))
            case name:
                items.append(("SET", _characters(name, argument)))
    return items


def _characters(name: str, argument: Any) -> Ranges:
    match name:
        case "LITERAL":
            return [(argument, argument)]
        case "NOT_LITERAL":
            return complement([(argument, argument)])
        case "RANGE":
            return [argument]
        case "CATEGORY":
            ranges = _CATEGORIES[argument.name.rpartition("_")[2]]
            return complement(ranges) if "_NOT_" in argument.name else ranges
        case "IN":
            members = [_characters(kind.name, value) for kind, value in argument if kind.name != "NEGATE"]
            ranges = [span for member in members for span in member]
            return complement(ranges) if len(members) < len(argument) else ranges
    feature = _FEATURES.get(name, "a possessive, atomic or conditional group")
    raise BadPattern(f"the regular expression has {feature}, which a grammar can't enforce")


def _unanchor(items: list[Item], anchor: str, edge: int) -> tuple[list[Item], bool]:
    """Remove the anchors at one edge, and say whether there were any."""
    if not items or items[edge][0] not in (anchor, "BRANCH"):
        return items, False
    rest = list(items)
    if items[edge][0] == anchor:
        del rest[edge]
        return _unanchor(rest, anchor, edge)[0], True
    options = [_unanchor(option, anchor, edge) for option in items[edge][1]]
    rest[edge] = ("BRANCH", [option for option, _ in options])
    return rest, any(found for _, found in options)


def _has_anchor(items: list[Item]) -> bool:
    inner = [argument[2] for name, argument in items if name == "REPEAT"]
    inner += [option for name, argument in items if name == "BRANCH" for option in argument]
    return any(name in ("START", "END") for name, _ in items) or any(map(_has_anchor, inner))


def _width(items: list[Item]) -> tuple[int, int]:
    least = most = 0
    for name, argument in items:
        low = high = 1
        if name == "REPEAT":
            low, high = _width(argument[2])
            low, high = low * argument[0], high * (ENDLESS if argument[1] is None else argument[1])
        elif name == "BRANCH":
            widths = [_width(option) for option in argument]
            low, high = min(width[0] for width in widths), max(width[1] for width in widths)
        least, most = least + low, min(most + high, ENDLESS)
    return least, most


def within(items: list[Item], least: int, most: int | None) -> list[Item]:
    """The pattern for texts of these lengths. It is narrowed at its last open-ended run of characters."""
    check_repeats(least)
    most = ENDLESS if most is None else most
    low, high = _width(items)
    if least <= low and high <= most:
        return items
    for at in reversed(range(len(items))):
        if is_run(items[at]):
            shortest, longest, body = items[at][1]
            low, high = _width(items[:at] + items[at + 1 :])
            shortest = max(shortest, least - low)
            longest = min(ENDLESS if longest is None else longest, most - high if most < ENDLESS else ENDLESS)
            if shortest <= longest:
                run = ("REPEAT", (shortest, longest if longest < ENDLESS else None, body))
                return [*items[:at], run, *items[at + 1 :]]
    raise Unenforceable("minLength and maxLength can't be enforced together with this pattern or format")


def is_run(item: Item) -> bool:
    return item[0] == "REPEAT" and [name for name, _ in item[1][2]] == ["SET"]
