"""What a schema asks of a string or a key, as a pattern."""

from itertools import groupby, takewhile
from operator import itemgetter

from app.generation.constraints.automata import Item
from app.generation.constraints.characters import complement, ranges_of
from app.generation.constraints.patterns import BadPattern, any_text, parse, within
from app.generation.constraints.rules import ENDLESS, Unenforceable
from app.generation.constraints.shapes import Shape
from app.generation.constraints.string_formats import BOUNDED, FORMATS


def string_pattern(shape: Shape) -> list[Item] | None:
    """None when any text will do."""
    least, most = shape.limits("Length")
    try:
        items = _described(shape, bounded=most is not None and most < ENDLESS)
        if items is None and not least and most is None:
            return None
        return within(any_text() if items is None else items, least, most)
    except Unenforceable as error:
        raise type(error)(f"at {shape.path}, {error}") from None


def _described(shape: Shape, bounded: bool) -> list[Item] | None:
    patterns = set(shape.all("pattern"))
    # Other formats, such as pydantic's "path" and "password", only annotate.
    formats = [name for name in shape.all("format") if name in FORMATS]
    if len(patterns) > 1:
        raise Unenforceable("two patterns apply to one string")
    try:
        if patterns:
            return parse(patterns.pop(), search=True)
    except BadPattern:
        # Zod restates each format as a pattern, and the one for email looks ahead.
        if formats != ["email"]:
            raise
    return parse((bounded and BOUNDED.get(formats[0])) or FORMATS[formats[0]]) if formats else None


def other_than(keys: list[str], reserved: str) -> list[Item]:
    """Text that is neither one of the keys nor the beginning of one, and has no `reserved` character."""
    if not keys and not reserved:
        return any_text()
    return [("BRANCH", _departures(sorted(keys), reserved)), _any_but(reserved)]


def free_of(markers: list[str]) -> list[Item]:
    """Text that holds none of the markers. Each is cut short of any character that could begin another."""
    firsts = "".join({marker[0] for marker in markers})
    stems = sorted(
        marker[0] + "".join(takewhile(lambda c: c not in firsts, marker[1:])) for marker in markers
    )
    beginnings = dict.fromkeys(stem[:end] for stem in stems for end in range(1, len(stem)))
    unfinished: list[list[Item]] = [
        [("SET", ranges_of(c)) for c in text] for text in beginnings if not text.startswith(tuple(stems))
    ]
    departed = [("BRANCH", _departures(stems, firsts, endless=False)[1:]), _any_but(firsts)]
    return [_any_but(firsts), ("REPEAT", (0, None, [("BRANCH", [departed, *unfinished])]))]


def _any_but(characters: str) -> Item:
    return "REPEAT", (0, None, [("SET", complement(ranges_of(characters)))])


def _departures(texts: list[str], reserved: str, endless: bool = True) -> list[list[Item]]:
    """Beginnings that none of the sorted texts has. If `endless`, a whole text and more is one too."""
    groups = {
        first: [text[1:] for text in group] for first, group in groupby(filter(None, texts), itemgetter(0))
    }
    options: list[list[Item]] = [[("SET", complement(ranges_of([*groups, *reserved])))]]
    for first, rests in groups.items():
        if endless or "" not in rests:
            options.append([("SET", ranges_of(first)), ("BRANCH", _departures(rests, reserved, endless))])
    return options
