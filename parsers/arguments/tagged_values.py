"""Reads values that stand between tags: bare text, and nested elements."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal

from parsers.arguments.base_reader import (
    UNREAD_KEY,
    ArgumentReader,
    ArgumentsWriter,
    ContainerWriter,
    Mistakes,
    Shortcut,
    escape,
)
from parsers.arguments.literal import MAX_DEPTH, LiteralReader
from parsers.arguments.scalars import LITERALS, MAX_SCALAR_LENGTH, number, unfinished_value
from parsers.schema import Schema

# Among the types, this one admits a quoted string, as JSON or Python writes it.
QUOTED = "quoted"
_OPENERS = {"{": "object", "[": "array", "(": "array", '"': QUOTED, "'": QUOTED}
_NUMBER_SO_FAR = re.compile(r"[+-]?[0-9_]*\.?[0-9]*([eE][+-]?[0-9]*)?")
# How much text between elements is held for a closer that may name it.
_MAX_STRAY_LENGTH = 2048


class BareValueReader(ArgumentReader):
    """Reads a value that stands as bare text, and may have any of the JSON `types`.

    It streams as a string from the moment that it can be nothing else. `is_listed` tells the strings that a
    schema enumerates, which stay strings whatever they look like.
    """

    def __init__(
        self, out: list[str], mistakes: Mistakes, types: frozenset[str], is_listed: Callable[[str], bool]
    ) -> None:
        super().__init__(out)
        self._mistakes = mistakes
        self._types = types
        self._is_listed = is_listed
        self._held: list[str] | None = []
        self._is_container = False
        # Its place in `out`, if it is a string.
        self._string_start = 0
        self._string_end: int | None = None
        if types == {"string"}:
            self._stream("")

    @property
    def shortcut(self) -> Shortcut | None:
        if self._held is None:
            return escape
        return None

    @property
    def may_hold_text(self) -> bool:
        """Whether the value may be a string, or has begun as a container, which may hold one."""
        return self._held is None or self._is_container or "string" in self._types

    @property
    def may_go_on(self) -> bool:
        if self._held is None:
            return True
        text = "".join(self._held).strip()
        return not (_container(text) if self._is_container else self._typed(text))

    @property
    def string(self) -> str | None:
        """The text of a value that was closed as a string."""
        if self._string_end is None:
            return None
        return json.loads("".join(self.out[self._string_start : self._string_end]))

    def write(self, text: str) -> int:
        if self._held is None:
            self.out.append(escape(text))
            return len(text)
        self._held.append(text)
        if not self._is_container:
            so_far = "".join(self._held)
            self._is_container = _OPENERS.get(so_far.lstrip()[:1]) in self._types
            if not self._is_container and (
                len(so_far) > MAX_SCALAR_LENGTH or not self._may_be_scalar(so_far.strip())
            ):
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
        self._string_end = len(self.out)

    def cut(self) -> None:
        if self._held:
            self.out.append(unfinished_value("".join(self._held)))

    def _stream(self, text: str) -> None:
        self._string_start = len(self.out)
        self.out.append('"' + escape(text))
        self._held = None

    def _may_be_scalar(self, text: str) -> bool:
        if not text or (self._types & {"number", "integer"} and _NUMBER_SO_FAR.fullmatch(text)):
            return True
        return any(word.startswith(text) and self._admits(value) for word, value in LITERALS.items())

    def _admits(self, literal: str) -> bool:
        if literal == "null":
            return "null" in self._types
        return "boolean" in self._types

    def _typed(self, text: str) -> str | None:
        """The JSON for `text` as a value that is no string, if the types admit one."""
        if self._is_container:
            return _container(text) or self._repaired_container(text)
        if (literal := LITERALS.get(text)) and self._admits(literal):
            return literal
        value = number(text)
        if value is None or "number" in self._types:
            return value
        if "integer" in self._types:
            return _integer(value)
        return None

    def _repaired_container(self, text: str) -> str | None:
        """The JSON of a container whose only faults are brackets and commas, where it can't be a string."""
        if "string" in self._types:
            return None
        mistakes = Mistakes()
        reader = LiteralReader([], mistakes, python=True)
        rest = text[reader.write(text) :]
        reader.close()
        if mistakes.fatal or mistakes.misquoted or not (mistakes.in_structure or rest.endswith(("]", "}"))):
            return None
        if rest.strip("]} \n"):
            self._mistakes.give_up()
            return None
        self._mistakes.guess_structure()
        self._mistakes.moved_keys |= mistakes.moved_keys
        return "".join(reader.out)


def _integer(value: str) -> str | None:
    """A JSON number as an integer, if it is a whole one, such as `2.0` or `1e3`."""
    digits = value.lower().partition("e")[0]
    if not digits.strip("-0."):
        return "0"
    # A number too small for a float may have an exponent too large for a Decimal.
    if float(value) == 0:
        return None
    exact = Decimal(value)
    if exact != int(exact):
        return None
    return str(int(exact))


def _container(text: str) -> str | None:
    """The JSON of a faultless container, which templates write as JSON or as Python."""
    mistakes = Mistakes()
    reader = LiteralReader([], mistakes, python=True)
    # The comma shows that a closing quote is one.
    read = reader.write(text + ",")
    if reader.done and not mistakes.found and read == len(text):
        return "".join(reader.out)
    return None


@dataclass(slots=True)
class _Element:
    """An element that is open."""

    tag: str
    schema: Schema
    # An element is a container or a leaf, and neither while it holds only whitespace.
    members: ContainerWriter | None = None
    leaf: BareValueReader | None = None
    is_array: bool = False
    # It is next to a missing closer. If it stays empty, its opener may be that closer, misspelled.
    is_doubtful: bool = False
    space: list[str] = field(default_factory=list)


class ElementReader(ArgumentReader):
    """Reads arguments that are written as nested elements, typed by the schema at every level."""

    def __init__(self, arguments: ArgumentsWriter, schema: Schema, item: str) -> None:
        super().__init__(arguments.out)
        self._mistakes = arguments.mistakes
        self._item = item
        self.stray_text = ""  # Text between elements, while it is held.
        self._last_leaf: BareValueReader | None = None
        self._stack = [_Element("", schema, arguments)]

    @property
    def shortcut(self) -> Shortcut | None:
        if leaf := self._stack[-1].leaf:
            return leaf.shortcut
        return None

    @property
    def may_go_on(self) -> bool:
        leaf = self._stack[-1].leaf
        return len(self._stack) > 2 or (len(self._stack) == 2 and (not leaf or leaf.may_go_on))

    def write(self, text: str) -> int:
        element = self._stack[-1]
        if element.leaf:
            element.leaf.write(text)
        elif self.stray_text or self._is_between_elements(element, text):
            self._hold(text)
        elif not element.members:
            element.space.append(text)
            if not text.isspace():
                self._make_leaf(element)
        return len(text)

    def open_element(self, tag: str, marker: str) -> None:
        """Read an opening tag. `marker` is its whole text, which stays text inside a value."""
        self._end_stray_text()
        depth = len(self._stack)
        self._close_before(tag)
        follows_unclosed = len(self._stack) < depth
        element = self._stack[-1]
        if element.leaf or len(self._stack) >= MAX_DEPTH:
            self._mistakes.guess_structure()
            self.write(marker)
        elif tag == element.tag and not element.members and not self._may_hold(element, tag):
            self._mistakes.guess_structure()  # The opener is doubled.
            if len(self._stack) > 2 and self._stack[-3].is_array and self._stack[-2].tag == tag:
                self._mistakes.give_up()  # Or it begins the next list, and the last one lacks its closer.
        else:
            self._push(tag)
            self._stack[-1].is_doubtful = follows_unclosed

    def close_element(self, tag: str, marker: str) -> None:
        """Read a closing tag, which also closes any elements left open inside its own."""
        if any(element.tag == tag for element in reversed(self._stack)):
            self._end_stray_text()
            while self._stack[-1].tag != tag:
                self._pop_unclosed()
            self._pop()
            return
        self._mistakes.guess_structure()
        if self.stray_text:
            self._wrap_stray_text(tag)
            self._pop_unclosed()
        elif self._stack[-1].leaf:
            self.write(marker)

    def close(self) -> None:
        self._end_stray_text()
        while len(self._stack) > 1:
            self._pop_unclosed()

    def cut(self) -> None:
        if self.stray_text:
            self._wrap_stray_text(UNREAD_KEY)
        element = self._stack[-1]
        if element.leaf:
            element.leaf.cut()

    def _is_between_elements(self, element: _Element, text: str) -> bool:
        if text.isspace():
            return False
        if element.members:
            return True
        # A container may also be written as JSON.
        return element.schema.types <= {"array", "object"} and text.lstrip()[0] not in "[{("

    def _hold(self, text: str) -> None:
        """Hold text between elements. It may be an element that lacks its opener, which its closer names."""
        self._mistakes.guess_structure()
        self.stray_text = (self.stray_text + text).lstrip()
        if len(self.stray_text) > _MAX_STRAY_LENGTH:
            self._wrap_stray_text(UNREAD_KEY)

    def _wrap_stray_text(self, tag: str) -> None:
        """Give the text that is held to a new element. No call is run with text that belongs to none."""
        text, self.stray_text = self.stray_text, ""
        if tag == UNREAD_KEY and self._stack[-1].members:
            self._mistakes.give_up()
        if tag != UNREAD_KEY or self._stack[-1].members:
            self._push(tag)
        self._make_leaf(self._stack[-1]).write(text)

    def _may_hold(self, element: _Element, tag: str) -> bool:
        types = element.schema.types
        if element.schema.required:
            return element.schema.declares(tag)
        return "object" in types or ("array" in types and tag == self._item)

    def _close_before(self, tag: str) -> None:
        """Close the open texts and lists if `tag` belongs to a container around them: they can't hold it."""
        for depth in reversed(range(len(self._stack))):
            element = self._stack[depth]
            if element.schema.declares(tag) or (element.is_array and tag == self._item):
                while len(self._stack) > depth + 1:
                    self._pop_unclosed()
                return
            if not element.leaf and not element.is_array:
                return

    def _end_stray_text(self) -> None:
        if self.stray_text:
            self._wrap_stray_text(UNREAD_KEY)
        if self._stack[-1].tag == UNREAD_KEY:
            self._pop()

    def _push(self, tag: str) -> None:
        parent = self._stack[-1]
        if not parent.members:
            kinds = parent.schema.types & {"array", "object"}
            parent.is_array = kinds == {"array"} or (kinds != {"object"} and tag == self._item)
            parent.members = ContainerWriter(self.out, array=parent.is_array)
        schema = parent.schema.item(parent.members.count) if parent.is_array else parent.schema.member(tag)
        parent.members.add(tag)
        self._stack.append(_Element(tag, schema))

    def _make_leaf(self, element: _Element) -> BareValueReader:
        element.leaf = self._last_leaf = BareValueReader(
            self.out, self._mistakes, element.schema.types, element.schema.lists
        )
        element.leaf.write("".join(element.space))
        return element.leaf

    def _pop_unclosed(self) -> None:
        """Close an element that lacks its closer.

        Items have one name at every depth, so the closer that is lacking may instead be the last text's.
        """
        self._stack[-1].is_doubtful = True
        self._pop()
        self._mistakes.guess_structure()
        if self._last_leaf and (text := self._last_leaf.string) is not None:
            self._mistakes.guess_end(text)
        self._last_leaf = None

    def _pop(self) -> None:
        element = self._stack.pop()
        types = element.schema.types
        if element.is_doubtful and not (element.members or element.leaf):
            self._mistakes.give_up()
        if element.members:
            element.members.close()
        elif not element.leaf and "string" not in types and types & {"array", "object"}:
            self.out.append("[]" if "array" in types else "{}")
        else:
            (element.leaf or self._make_leaf(element)).close()
