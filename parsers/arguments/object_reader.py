"""Reads what the model writes where an object of arguments is due: an object, or raw text in its place."""

import json
import re

from parsers.arguments.base_reader import ArgumentReader, ArgumentsWriter, Mistakes, Shortcut
from parsers.arguments.literal import LiteralReader
from parsers.arguments.scalars import LITERALS, MAX_SCALAR_LENGTH
from parsers.arguments.tagged_values import BareValueReader
from parsers.schema import Schema

_RUN_ON = re.compile(rf"({'|'.join(LITERALS)}|-?[0-9]{{1,32}}(?:\.[0-9]{{1,32}})?)([^\W\d]\w{{0,64}})")
_LAST_KEY = re.compile(r",\s*([^\W\d][\w-]*)\s*\Z")
_BRACKET_OR_EQUALS = re.compile(r"[()\[\]=]")
_DEPTHS = {"(": 1, "[": 1, ")": -1, "]": -1, "=": 0}


class ObjectReader(ArgumentReader):
    """Adds the members of the object that the model writes next. Anything else is kept as a raw text.

    A raw text that begins with one of `value_starts` (with anything, if that is None) is read as one JSON
    value. Any other runs on until the call's markup ends it.
    """

    def __init__(
        self,
        arguments: ArgumentsWriter,
        literal: LiteralReader | None = None,
        *,
        value_starts: str | None = "",
    ) -> None:
        super().__init__(arguments.out)
        self._arguments = arguments
        self._value_starts = value_starts
        self.literal = literal or LiteralReader(arguments.out, arguments.mistakes)
        self.begun = False
        self.is_raw = False
        self._inner: ArgumentReader = self.literal
        self._space: list[str] = []
        # The JSON of a value that is no object.
        self._other: list[str] | None = None

    @property
    def quoted(self) -> bool:
        return self._inner.quoted

    @property
    def shortcut(self) -> Shortcut | None:
        if self._other is None:
            return self._inner.shortcut
        return None

    @property
    def may_go_on(self) -> bool:
        return self._inner.may_go_on

    def write(self, text: str) -> int:
        at = 0
        if not self.begun:
            at = len(text) - len(text.lstrip())
            self._space.append(text[:at])
            if at == len(text):
                return at
            at += self._begin(text[at])
        at += self._inner.write(text[at:])
        self.done = self._inner.done
        return at

    def toggle_string(self) -> None:
        if not self.begun:
            self.begun = True
            self._other = self.literal.out = []
        self.literal.toggle_string()
        self.done = self.literal.done

    def close(self) -> None:
        self._arguments.mistakes.note(not self.begun)
        if self.begun:
            self._inner.close()
            self._keep_other()

    def cut(self) -> None:
        self._inner.cut()
        self._keep_other()

    def _begin(self, character: str) -> int:
        """Choose a reader by the first character, and return how many characters that takes."""
        self.begun = True
        if self.literal.begins_object(character):
            self.literal.enter(character, self._arguments)
            return 1
        if self._value_starts is None or character in self._value_starts:
            self._other = self.literal.out = []
        else:
            self.is_raw = True
            self._inner = RawTextReader(self._arguments)
            self._inner.write("".join(self._space))
        return 0

    def _keep_other(self) -> None:
        """Keep a value that is no object as a raw text."""
        if self._other is not None:
            self._arguments.mistakes.note()
            self._arguments.raw_texts.append("".join(self._other))


class RawTextReader(ArgumentReader):
    """Holds text until the call's markup ends it. Only the whole of it shows what it is."""

    def __init__(self, arguments: ArgumentsWriter) -> None:
        super().__init__(arguments.out)
        self._arguments = arguments
        self._parts: list[str] = []

    def write(self, text: str) -> int:
        self._parts.append(text)
        return len(text)

    def close(self) -> None:
        self._arguments.mistakes.note()
        self._arguments.raw_texts.append("".join(self._parts))

    cut = close


class SchemaTypedReader(LiteralReader):
    """Reads an object whose own spelling can't be trusted, so that the tool's schema has to settle it.

    Some templates write past calls carelessly: they quote every value or none, or leave out the commas. A
    model that has such calls in its prompt may write its next one in the same way. So keys are held until
    they are whole, and so are values that may change type.
    """

    def __init__(self, out: list[str], mistakes: Mistakes, schema: Schema, *, python: bool) -> None:
        super().__init__(out, mistakes, python=python, bare_keys=True)
        self._schema = schema
        self._member = schema
        self._begins_string = False
        self._open_brackets = 0
        # Where the JSON goes, while `out` is the item that is held.
        self._destination: list[str] | None = None

    @property
    def shortcut(self) -> Shortcut | None:
        if self._destination is None:
            return super().shortcut
        return None

    def toggle_string(self) -> None:
        if not self._raw:
            self._end_scalar()
            self._begins_string = True
        super().toggle_string()

    def cut(self) -> None:
        super().cut()
        self._release()

    def _open_string(self, opening: str) -> None:
        self._begins_string = True
        super()._open_string(opening)
        if self._string and len(self._stack) == 1:
            self._string.is_key = self._schema.declares

    def _open(self, opener: str) -> None:
        super()._open(opener)
        self._release()

    def _read_word(self, word: list[str], text: str, at: int) -> int:
        if not self._python or self._is_key or len(self._stack) > 1:
            return super()._read_word(word, text, at)
        if self._member.types - {"null"} == {"string"}:
            return self._read_unquoted(word, text, at)
        # In `days=3port="Brest"` a value has run on into the next key.
        equals = text.find("=", at, at + MAX_SCALAR_LENGTH)
        if equals >= 0 and len(word) <= MAX_SCALAR_LENGTH:
            found = _RUN_ON.fullmatch("".join(word) + text[at:equals])
            if found and self._schema.declares(found[2]):
                self._mistakes.guess_structure()
                self._end_before_key(found[1], found[2])
                return equals
        return super()._read_word(word, text, at)

    def _read_unquoted(self, word: list[str], text: str, at: int) -> int:
        """Read a string without quotes. It ends before `, KEY=`, or at a bracket that it didn't open."""
        found = _BRACKET_OR_EQUALS.search(text, at)
        end = found.start() if found else len(text)
        if end > at:
            word.append(text[at:end])
        if not found:
            return end
        if self._open_brackets == 0 and found[0] in ")]":
            self._end_word([self._without_lone_quote("".join(word).rstrip(", \n"))])
            return end
        if self._open_brackets == 0 and found[0] == "=" and (key := _last_key(word)):
            self._end_before_key(self._without_lone_quote("".join(word).removesuffix(key[0])), key[1])
            return end
        self._open_brackets += _DEPTHS[found[0]]
        word.append(found[0])
        return found.end()

    def _without_lone_quote(self, text: str) -> str:
        """The text without a closing quote whose opening one was left out."""
        if not text.endswith(("'", '"')):
            return text
        if "\\" in text:
            self._mistakes.give_up()  # The backslash may or may not begin an escape.
        return text[:-1] if text.count(text[-1]) == 1 else text

    def _end_before_key(self, value: str, key: str) -> None:
        """End a bare value and the key after it, which were read as one word."""
        self._end_word([value])
        self._comma()
        self._begin_item()
        self._end_word([key])

    def _begin_item(self) -> None:
        super()._begin_item()
        is_string, self._begins_string = self._begins_string, False
        streams = is_string and not self._is_key and "string" in self._member.types
        if len(self._stack) == 1 and not streams:
            self._destination, self.out = self.out, []

    def _end_item(self) -> None:
        if self._destination is not None:
            written = "".join(self.out)
            if self._is_key:
                self._member = self._schema.member(json.loads(written))
            else:
                self.out = self._typed(written)
            self._release()
        super()._end_item()

    def _typed(self, written: str) -> list[str]:
        """The JSON of a value, retyped if it is quoted and can't be a string, or unquoted and must be one."""
        types = self._member.types
        if written.startswith('"'):
            if "string" in types:
                return [written]
            text = json.loads(written)
        elif types == {"string"} and written not in LITERALS:
            text = written
        else:
            return [written]
        value = BareValueReader([], self._mistakes, types, self._member.lists)
        value.write(text)
        value.close()
        return value.out

    def _release(self) -> None:
        """Pass on the key or value that is held."""
        if self._destination is not None:
            self._destination += self.out
            self.out, self._destination = self._destination, None


def _last_key(word: list[str]) -> re.Match[str] | None:
    return _LAST_KEY.search("".join(word[-MAX_SCALAR_LENGTH:])[-MAX_SCALAR_LENGTH:])
