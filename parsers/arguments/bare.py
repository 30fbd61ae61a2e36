"""A value that stands as bare text between tags, and takes its type from elsewhere."""

import re
from collections.abc import Callable
from decimal import Decimal

from parsers.arguments.literal import Literal
from parsers.arguments.reader import Reader, Shortcut, escape
from parsers.arguments.scalars import LITERALS, LONGEST, number

# Among the types, this one admits a quoted JSON string.
QUOTED = "quoted"
_OPENERS = {"{": "object", "[": "array", "(": "array", '"': QUOTED}
_NUMBER_SO_FAR = re.compile(r"[+-]?[0-9_]*\.?[0-9]*([eE][+-]?[0-9]*)?")


class BareValue(Reader):
    """Streams as a string from the moment that it can be nothing else.

    `is_listed` tells the strings that a schema enumerates, which stay strings whatever they look like.
    """

    def __init__(self, out: list[str], types: frozenset[str], is_listed: Callable[[str], bool]) -> None:
        super().__init__(out)
        self._types = types
        self._is_listed = is_listed
        self._held: list[str] | None = []
        self._is_container = False
        if types == {"string"}:
            self._stream("")

    @property
    def shortcut(self) -> Shortcut | None:
        return escape if self._held is None else None

    def write(self, text: str) -> int:
        if self._held is None:
            self.out.append(escape(text))
            return len(text)
        self._held.append(text)
        if not self._is_container:
            so_far = "".join(self._held)
            self._is_container = _OPENERS.get(so_far.lstrip()[:1]) in self._types
            if not self._is_container and (len(so_far) > LONGEST or not self._may_be_scalar(so_far.strip())):
                self._stream(so_far)
        return len(text)

    def close(self) -> None:
        if self._held is not None:
            text = "".join(self._held)
            if not self._is_listed(text) and (value := self._typed(text.strip())):
                self.out.append(value)
                return
            self._stream(text)
        self.out.append('"')

    def cut(self) -> None:
        self.out += self._held or ()

    def _stream(self, text: str) -> None:
        self.out.append('"' + escape(text))
        self._held = None

    def _may_be_scalar(self, text: str) -> bool:
        if not text or (self._types & {"number", "integer"} and _NUMBER_SO_FAR.fullmatch(text)):
            return True
        return any(word.startswith(text) and self._admits(value) for word, value in LITERALS.items())

    def _admits(self, literal: str) -> bool:
        return ("null" if literal == "null" else "boolean") in self._types

    def _typed(self, text: str) -> str | None:
        if self._is_container:
            return _container(text)
        if literal := LITERALS.get(text):
            return literal if self._admits(literal) else None
        value = number(text)
        if value is None or "number" in self._types:
            return value
        return _integer(value) if "integer" in self._types else None


def _integer(value: str) -> str | None:
    if float(value) == 0:  # Its exponent may be of any size.
        return "0" if not value.lower().partition("e")[0].strip("-0.") else None
    exact = Decimal(value)
    return str(int(exact)) if exact == int(exact) else None


def _container(text: str) -> str | None:
    """Templates write containers as JSON or as Python. One that is neither stays a string."""
    reader = Literal([], python=True)
    # The comma shows that a closing quote is one.
    read = reader.write(text + ",")
    return "".join(reader.out) if reader.done and not reader.mended and read == len(text) else None
