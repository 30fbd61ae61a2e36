"""A grammar can't tell that a value fits only one option of a `oneOf`, so that is proved beforehand."""

from itertools import permutations

from app.generation.constraints.rules import Rules, Unenforceable
from app.generation.constraints.schema import Document
from app.generation.constraints.shapes import Shape, shapes_of

_NUMBERS = {"number", "integer"}


def check_exclusive(document: Document, rules: Rules) -> None:
    while document.exclusive:
        node, options = document.exclusive.pop()
        shapes, fitting = (
            [
                [shape for branch in option for shape in shapes_of((node, *branch), any_type)]
                for option in options
            ]
            for any_type in (False, True)
        )
        if all(shape.choices is not None for option in fitting for shape in option):
            values = [repr(value) for option in shapes for shape in option for value in shape.choices or ()]
            if len(set(values)) == len(values):
                continue
        rules.spend(symbols=sum(map(len, shapes)) * sum(map(len, fitting)))
        places = permutations(range(len(options)), 2)
        pairs = ((mine, theirs) for i, j in places for mine in shapes[i] for theirs in fitting[j])
        if not all(_never_fits(document, written, other, depth=2) for written, other in pairs):
            raise Unenforceable(f"the options of the oneOf at {node.path} may overlap; use anyOf")


def _never_fits(document: Document, written: Shape, other: Shape, depth: int) -> bool:
    """Whether no value that the grammar writes for one shape fits the other."""
    if written.type != other.type and not {written.type, other.type} <= _NUMBERS:
        return True
    if (values := written.choices) is not None:
        listed = other.choices
        return not any(other.admits(value) and (listed is None or value in listed) for value in values)
    if written.type != "object" or not depth:
        return False
    if not written.is_open and other.required.keys() - written.keys:
        return True
    return any(
        all(
            _never_fits(document, mine, theirs, depth - 1)
            for mine in document.shapes(written.member(key))
            for theirs in document.shapes(other.member(key), any_type=True)
        )
        for key in written.keys
        if key in written.required or key in other.required
    )
