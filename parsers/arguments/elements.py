"""Values written as nested elements, typed by the schema at every level."""

from dataclasses import dataclass, field

from parsers.arguments.bare import BareValue
from parsers.arguments.literal import DEEPEST
from parsers.arguments.members import Members
from parsers.arguments.reader import Reader, Shortcut
from parsers.schema import Schema

# Holds text that stands between the children of an element.
_STRAY_KEY = "$text"
_LONGEST_ORPHAN = 2048


@dataclass(slots=True)
class _Element:
    tag: str
    schema: Schema
    # An element is a container or a leaf, and neither while it holds only whitespace.
    members: Members | None = None
    leaf: BareValue | None = None
    is_array: bool = False
    space: list[str] = field(default_factory=list)


class ElementReader(Reader):
    def __init__(self, members: Members, schema: Schema, item: str) -> None:
        super().__init__(members.out)
        self._item = item
        self.orphan = ""  # Text between elements, while it is held.
        self.keys: set[str] = set()  # Those of the arguments.
        self._stack = [_Element("", schema, members)]

    @property
    def shortcut(self) -> Shortcut | None:
        if leaf := self._stack[-1].leaf:
            return leaf.shortcut
        return None

    def write(self, text: str) -> int:
        element = self._stack[-1]
        if element.leaf:
            element.leaf.write(text)
        elif self.orphan or self._is_between_elements(element, text):
            self._hold(text)
        elif not element.members:
            element.space.append(text)
            if not text.isspace():
                self._make_leaf(element)
        return len(text)

    def open_element(self, tag: str, marker: str) -> None:
        self._end_stray_text()
        self._close_before(tag)
        element = self._stack[-1]
        if element.leaf or len(self._stack) >= DEEPEST:
            self.repaired = True
            self.write(marker)
        elif tag == element.tag and not element.members and not self._may_hold(element, tag):
            self.repaired = True  # The opener is doubled.
        else:
            self._push(tag)

    def close_element(self, tag: str, marker: str) -> None:
        if any(element.tag == tag for element in reversed(self._stack)):
            self._end_stray_text()
            while self._pop() != tag:
                self.repaired = True
            return
        self.repaired = True
        if self.orphan:
            self._adopt(tag)
            self._pop()
        elif self._stack[-1].leaf:
            self.write(marker)

    def close(self) -> None:
        self._end_stray_text()
        while len(self._stack) > 1:
            self.repaired = True
            self._pop()

    def cut(self) -> None:
        if self.orphan:
            self._adopt(_STRAY_KEY)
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
        """Text between elements may be one that lacks its opener, and then its closer will name it."""
        self.repaired = True
        self.orphan = (self.orphan + text).lstrip()
        if len(self.orphan) > _LONGEST_ORPHAN:
            self._adopt(_STRAY_KEY)

    def _adopt(self, tag: str) -> None:
        text, self.orphan = self.orphan, ""
        if tag != _STRAY_KEY or self._stack[-1].members:
            self._push(tag)
        self._make_leaf(self._stack[-1]).write(text)

    def _may_hold(self, element: _Element, tag: str) -> bool:
        types = element.schema.types
        if element.schema.required:
            return element.schema.declares(tag)
        return "object" in types or ("array" in types and tag == self._item)

    def _close_before(self, tag: str) -> None:
        """Text and lists can't hold a member of an object around them, so their closers were left out."""
        for depth in reversed(range(len(self._stack))):
            element = self._stack[depth]
            if element.schema.declares(tag) or (element.is_array and tag == self._item):
                while len(self._stack) > depth + 1:
                    self.repaired = True
                    self._pop()
                return
            if not element.leaf and not element.is_array:
                return

    def _end_stray_text(self) -> None:
        if self.orphan:
            self._adopt(_STRAY_KEY)
        if self._stack[-1].tag == _STRAY_KEY:
            self._pop()

    def _push(self, tag: str) -> None:
        parent = self._stack[-1]
        if not parent.members:
            kinds = parent.schema.types & {"array", "object"}
            parent.is_array = kinds == {"array"} or (kinds != {"object"} and tag == self._item)
            parent.members = Members(self.out, array=parent.is_array)
        schema = parent.schema.item(parent.members.count) if parent.is_array else parent.schema.member(tag)
        parent.members.add(tag)
        if parent is self._stack[0]:
            self.keys.add(tag)
        self._stack.append(_Element(tag, schema))

    def _make_leaf(self, element: _Element) -> BareValue:
        element.leaf = BareValue(self.out, element.schema.types, element.schema.lists)
        element.leaf.write("".join(element.space))
        return element.leaf

    def _pop(self) -> str:
        element = self._stack.pop()
        types = element.schema.types
        if element.members:
            element.members.close()
        elif not element.leaf and "string" not in types and types & {"array", "object"}:
            self.out.append("[]" if "array" in types else "{}")
        else:
            (element.leaf or self._make_leaf(element)).close()
        return element.tag
