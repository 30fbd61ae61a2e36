"""A grammar reads `oneOf` as `anyOf`. That is exact if no value it writes for one option fits another."""

from itertools import permutations

from app.grammar.schema import Branch, Document
from app.grammar.shapes import Shape, fitting_shapes, shapes, written_shapes

_NUMBERS = {"number", "integer"}
_MAX_PAIRS = 2000


def relax_overlaps(document: Document) -> None:
    while document.exclusive and "oneOf" not in document.relaxed:
        node, options = document.exclusive.pop()
        if not _are_exclusive(document, [[(node, *branch) for branch in option] for option in options]):
            document.relax("oneOf")


def _are_exclusive(document: Document, options: list[list[Branch]]) -> bool:
    written = [
        [shape for branch in option for shape in written_shapes(document, branch)] for option in options
    ]
    fitting = [[shape for branch in option for shape in fitting_shapes(branch)] for option in options]
    if all(shape.choices is not None for option in fitting for shape in option):
        values = [value for option in written for shape in option for value in shape.choices or ()]
        if all(isinstance(value, str | int) for value in values):
            return len(set(values)) == len(values)
    if sum(map(len, written)) * len(options) > _MAX_PAIRS:
        return False
    places = permutations(range(len(options)), 2)
    pairs = ((mine, theirs) for i, j in places for mine in written[i] for theirs in fitting[j])
    return all(_never_fits(document, mine, theirs, depth=2) for mine, theirs in pairs)


def _never_fits(document: Document, written: Shape, other: Shape, depth: int) -> bool:
    """Whether no value that the grammar writes for one shape fits the other."""
    if written.type != other.type and not {written.type, other.type} <= _NUMBERS:
        return True
    if written.choices is not None:
        return not any(map(other.admits, written.choices))
    if written.type != "object" or not depth:
        return False
    if not written.is_open and not written.key_patterns and other.required.keys() - written.keys:
        return True
    return any(
        all(
            _never_fits(document, mine, theirs, depth - 1)
            for mine in shapes(document, written.member(key))
            for branch in document.branches(other.member(key))
            for theirs in fitting_shapes(branch)
        )
        for key in written.keys
        if (key in written.required or key in other.required) and written.member(key) != other.member(key)
    )
