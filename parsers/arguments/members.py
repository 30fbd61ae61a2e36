"""The object that holds a call's arguments."""

import json
from json.encoder import encode_basestring

from parsers.arguments.literal import Literal
from parsers.arguments.reader import Reader, Shortcut


class Members:
    """Writes the braces and keys of an object, whose values others write."""

    def __init__(self, out: list[str], *, array: bool = False) -> None:
        self.out = out
        self.count = 0
        self._brackets = "[]" if array else "{}"
        self._opened = False

    def open(self) -> None:
        if not self._opened:
            self.out.append(self._brackets[0])
        self._opened = True

    def add(self, key: str) -> None:
        self.open()
        if self.count:
            self.out.append(", ")
        if self._brackets == "{}":
            self.out.append(f"{encode_basestring(key)}: ")
        self.count += 1

    def close(self) -> None:
        self.open()
        self.out.append(self._brackets[1])


class ObjectReader(Reader):
    """Adds the members of the object that the model writes next.

    It may come encoded in a string, or be null. Anything else is kept under the key `value`.
    """

    def __init__(self, members: Members, *, python: bool = False, bare_keys: bool = False) -> None:
        super().__init__(members.out)
        self._members = members
        self._python = python
        self.literal = Literal(members.out, python=python, bare_keys=bare_keys)
        self.begun = False
        # The JSON of a value that is no object. It is held until it is whole.
        self._other: list[str] | None = None

    @property
    def quoted(self) -> bool:
        return self.literal.quoted

    @property
    def shortcut(self) -> Shortcut | None:
        if self._other is None:
            return self.literal.shortcut
        return None

    def write(self, text: str) -> int:
        at = 0
        if not self.begun:
            at = len(text) - len(text.lstrip())
            if at == len(text):
                return at
            at += self._begin(text[at])
        at += self.literal.write(text[at:])
        self.done = self.literal.done
        return at

    def toggle_string(self) -> None:
        if not self.begun:
            self._begin("")
        self.literal.toggle_string()
        self.done = self.literal.done

    def close(self) -> None:
        if self.begun:
            self.literal.close()
            if self.literal.has_members:
                self._members.count += 1
            self.repaired = self.literal.repaired or self._other is not None
        if self._other is not None:
            self._add_other("".join(self._other))

    def cut(self) -> None:
        self.literal.cut()
        self.out += self._other or ()

    def _begin(self, character: str) -> int:
        self.begun = True
        if character == "{" or (character == "(" and self._python):
            self._members.open()
            self.literal.enter(character, empty=not self._members.count)
            return 1
        self._other = self.literal.out = []
        return 0

    def _add_other(self, value: str) -> None:
        text = json.loads(value).strip() if value.startswith('"') else value
        if text.startswith("{"):
            inner = ObjectReader(self._members)
            rest = text[inner.write(text) :].strip(" \t\r\n}")
            inner.close()
            value = encode_basestring(rest)
            text = rest
        if text not in ("", "null"):
            self._members.add("value")
            self.out.append(value)
