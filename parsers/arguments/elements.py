"""Values written as nested elements, typed by the schema at every level."""

from dataclasses import dataclass, field

from parsers.arguments.bare import BareValue
from parsers.arguments.literal import DEEPEST
from parsers.arguments.members import Members
from parsers.arguments.reader import Reader, Shortcut
from parsers.arguments.schema import Schema

# Holds text that stands between the children of an element.
_STRAY_KEY = "$text"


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
        self._stack = [_Element("", schema, members)]

    @property
    def shortcut(self) -> Shortcut | None:
        leaf = self._stack[-1].leaf
        return leaf.shortcut if leaf else None

    def write(self, text: str) -> int:
        element = self._stack[-1]
        if element.leaf:
            element.leaf.write(text)
        elif not element.members:
            element.space.append(text)
            if not text.isspace():
                self._make_leaf(element)
        elif not text.isspace():
            self.mended = True
            self._push(_STRAY_KEY)
            self.write(text.lstrip())
        return len(text)

    def open_element(self, tag: str, marker: str) -> None:
        self._end_stray_text()
        if self._stack[-1].leaf or len(self._stack) >= DEEPEST:
            self.write(marker)
        else:
            self._push(tag)

    def close_element(self, tag: str, marker: str) -> None:
        if not any(element.tag == tag for element in reversed(self._stack)):
            self.write(marker)
            return
        while self._pop() != tag:
            self.mended = True

    def close(self) -> None:
        while len(self._stack) > 1:
            self.mended = True
            self._pop()

    def cut(self) -> None:
        element = self._stack[-1]
        if element.leaf:
            element.leaf.cut()

    def _end_stray_text(self) -> None:
        if self._stack[-1].tag == _STRAY_KEY:
            self._pop()

    def _push(self, tag: str) -> None:
        parent = self._stack[-1]
        if not parent.members:
            kinds = parent.schema.types & {"array", "object"}
            parent.is_array = kinds == {"array"} or (kinds != {"object"} and tag == self._item)
            parent.members = Members(self.out, parent.is_array)
        schema = parent.schema.item(parent.members.count) if parent.is_array else parent.schema.member(tag)
        parent.members.add(tag)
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
