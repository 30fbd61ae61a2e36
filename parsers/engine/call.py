"""One call, while it is being read."""

from collections.abc import Mapping
from typing import Any

from parsers.arguments.bare import QUOTED, BareValue
from parsers.arguments.elements import ElementReader
from parsers.arguments.literal import Literal
from parsers.arguments.members import Members, ObjectReader
from parsers.arguments.reader import Reader
from parsers.arguments.schema import Schema
from parsers.syntax import BareKeys, CallSyntax, Elements, Keywords, Tagged

_STRING = frozenset({"string"})
_JSON = frozenset({"integer", "number", "boolean", "null", "object", "array", QUOTED})


class Call:
    def __init__(self, syntax: CallSyntax, tools: Mapping[str, Any], start: int) -> None:
        self._style = syntax.arguments
        self._tools = tools
        self._members = Members([])
        self._keys: set[str] = set()
        self._whole = False  # The model has closed an object of arguments.
        self._ended = False
        self.name: str | None = None
        self.id: str | None = None
        self.reader: Reader | None = None
        self.mended = False
        # Where the part of the body that no event covers yet begins.
        self.cursor = start

    @property
    def schema(self) -> Schema:
        parameters = self._tools.get(self.name or "")
        return Schema([parameters], parameters)

    def lacks(self, key: str) -> bool:
        return key not in self._keys and self.schema.declares(key)

    def take_json(self) -> str:
        out = self._members.out
        text = "".join(out)
        out.clear()
        return text

    def read_arguments(self) -> None:
        style = self._style
        if isinstance(style, Elements):
            self.reader = ElementReader(self._members, self.schema, style.item)
        else:
            python = isinstance(style, Keywords)
            self.reader = ObjectReader(self._members, python, python or isinstance(style, BareKeys))

    def read_json_value(self, key: str) -> None:
        self._members.add(key)
        self.reader = Literal(self._members.out)

    def read_bare_value(self, key: str, stated_type: str | None) -> None:
        style = self._style
        assert isinstance(style, Tagged)
        key = key.strip()
        for character, entity in reversed(style.entities):
            key = key.replace(entity, character)
        self._keys.add(key)
        self._members.add(key)
        if stated_type is None:
            schema = self.schema.member(key)
            self.reader = BareValue(self._members.out, schema.types, schema.lists)
        else:
            types = _STRING if stated_type == style.types.get("string") else _JSON
            self.reader = BareValue(self._members.out, types, lambda _: False)

    def end_value(self) -> None:
        if reader := self.reader:
            self._whole = reader.done and isinstance(reader, ObjectReader)
            reader.close()
            self.mended |= reader.mended
            self.reader = None

    def end_arguments(self) -> None:
        self.end_value()
        if not self._ended:
            self._members.close()
        self._ended = True

    def cut(self) -> None:
        if self.reader:
            self.reader.cut()
        elif self._whole:
            self.end_arguments()
