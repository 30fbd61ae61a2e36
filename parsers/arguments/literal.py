"""One JSON or Python value, however it is miswritten. Valid JSON passes through unchanged.

What has been streamed can't be taken back, so the reader writes only what stays right whatever follows. It
keeps the open containers on a stack, and knows what must come next. Where the model writes something else,
the reader supplies what is missing or drops what is stray. A comma is written only once an item follows it,
and a bare word only once it is whole.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from json.encoder import encode_basestring

from parsers.arguments.reader import Reader, Shortcut, escape
from parsers.arguments.scalars import LITERALS, number
from parsers.arguments.strings import String

# Deeper brackets are read as text, since JSON libraries refuse deep nesting.
DEEPEST = 100
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_SPACE = re.compile(r"[ \t\r\n]+")
_QUOTE = re.compile("[\"']")
_PYTHON_QUOTE = re.compile("r?(\"{3}|'{3}|[\"'])")
_UNFINISHED_QUOTE = re.compile("r?(\"{0,2}|'{0,2})\\Z")
_WORDS = {
    # By whether the dialect is Python's and whether the word is a key.
    (False, False): re.compile(r'[^,}\]"\n]*'),
    (False, True): re.compile(r'[^,}\]"\n:=]*'),
    (True, False): re.compile(r"""[^,}\])"'\n]*"""),
    (True, True): re.compile(r"""[^,}\])"'\n:=]*"""),
}


class _Next(Enum):
    ITEM = auto()
    COLON = auto()
    VALUE = auto()
    COMMA = auto()


@dataclass(slots=True)
class _Container:
    closer: str  # As the model writes it.
    is_object: bool
    ending: str  # The JSON that is written for the closer.
    empty: bool = True


class Literal(Reader):
    """`python` admits Python's literals and `bare_keys` unquoted keys. Either is repaired otherwise."""

    def __init__(self, out: list[str], *, python: bool = False, bare_keys: bool = False) -> None:
        super().__init__(out)
        self._bare_keys = bare_keys
        self._python = python
        self._stack: list[_Container] = []
        self._root: _Container | None = None
        self._next = _Next.VALUE
        self._is_key = False
        self._string: String | None = None
        self._word: list[str] | None = None
        self._raw = False
        self._undecided = ""
        # Whitespace waits with the comma before it, which is written only once an item follows.
        self._space = ""

    @property
    def quoted(self) -> bool:
        return self._string is not None and not self._undecided.startswith(self._string.quote)

    @property
    def shortcut(self) -> Shortcut | None:
        if self._raw:
            return escape
        if self._string and not self._undecided:
            return self._string.shortcut
        return None

    def write(self, text: str) -> int:
        if self._raw:
            self.out.append(escape(text))
            return len(text)
        held = len(self._undecided)
        at = self._read(self._undecided + text, final=False)
        if self.done:
            return max(at - held, 0)
        return len(text)

    def enter(self, opener: str, *, empty: bool) -> None:
        """Read the members of an object whose braces the caller writes. It may have members already."""
        self._stack.append(_Container(_CLOSERS[opener], is_object=True, ending="", empty=empty))
        self._root = self._stack[0]
        self._next = _Next.ITEM

    @property
    def has_members(self) -> bool:
        return self._root is not None and not self._root.empty

    @property
    def depth(self) -> int:
        return len(self._stack)

    @property
    def in_string(self) -> bool:
        return self._raw or self.quoted

    @property
    def awaits_value(self) -> bool:
        """Whether a key or a value could begin here. One does after a key that lacks its colon."""
        if self._word is not None:
            return self._is_key
        return self._next is not _Next.COMMA

    def end_string(self) -> None:
        """End a string that lacks one of its quotes. Without the opening one, it has been read as a word."""
        if self._raw:
            self.toggle_string()
        elif self._word is not None:
            self.out.append(encode_basestring("".join(self._word)))
            self._word = None
            self._end_item()
        else:
            self._end_scalar()

    def toggle_string(self) -> None:
        """Begin or end a string whose quotes are markers and whose text has no escapes."""
        if self._raw:
            self.out.append('"')
            self._raw = False
            self._end_item()
            return
        self._end_scalar()
        if not self.done:
            self._begin_item()
            self.out.append('"')
            self._raw = True

    def close(self) -> None:
        if self._raw:
            self.repaired = True
            self.toggle_string()
        self._end_scalar()
        if not self.done and not self._stack:
            self._fill()
        while self._stack:
            self.repaired = True
            self._pop()

    def cut(self) -> None:
        self._read(self._undecided, final=True)
        self.out.append("".join(self._word or ()))

    def _read(self, text: str, final: bool) -> int:
        at = 0
        while at < len(text) and not self.done:
            if self._string:
                after = self._read_string(self._string, text, at, final)
            elif self._word is not None:
                at = self._read_word(self._word, text, at)
                continue
            else:
                after = self._step(text, at, final)
            if after == at:
                break
            at = after
        self._undecided = "" if self.done else text[at:]
        return at

    def _step(self, text: str, at: int, final: bool) -> int:
        character = text[at]
        if space := _SPACE.match(text, at):
            self._space = (self._space + space[0])[:64]
            return space.end()
        if self._python and not final and _UNFINISHED_QUOTE.match(text, at):
            return at
        if opening := (_PYTHON_QUOTE if self._python else _QUOTE).match(text, at):
            self._open_string(opening[0])
            return opening.end()
        if character in "{[" or (character == "(" and self._python):
            self._open(character)
        elif character in "}]" or (character == ")" and self._python):
            self._shut(character)
        elif character == ",":
            self._comma()
        elif self._next is _Next.COLON and character in ":=":
            self.repaired |= character == "=" and not self._python
            self._put(":")
            self._next = _Next.VALUE
        else:
            self._begin_item()
            self._word = [character]
        return at + 1

    def _put(self, text: str) -> None:
        self.out.append(self._space + text)
        self._space = ""

    def _begin_item(self) -> None:
        """Write the punctuation that a key or a value needs before it."""
        self._is_key = self._wants_key()
        self.repaired |= self._next in (_Next.COLON, _Next.COMMA)
        if self._next is _Next.COLON:
            self.out.append(":")
        elif self._next is not _Next.VALUE:
            if not self._stack[-1].empty:
                self.out.append(",")
            self._stack[-1].empty = False
        self._put("")

    def _wants_key(self) -> bool:
        return self._next in (_Next.ITEM, _Next.COMMA) and self._stack[-1].is_object

    def _end_item(self) -> None:
        self._next = _Next.COLON if self._is_key else _Next.COMMA
        self._is_key = False
        self.done = not self._stack

    def _fill(self) -> None:
        """Give a key that has no value one."""
        if self._next in (_Next.COLON, _Next.VALUE):
            self.repaired = True
            self._begin_item()
            self.out.append("null")
            self._end_item()

    def _comma(self) -> None:
        self.repaired |= self._next is _Next.ITEM
        self._fill()
        self._next = _Next.ITEM

    def _open(self, opener: str) -> None:
        if self._wants_key():  # As in `{{"a": 1}}`.
            self.repaired = True
            return
        self._begin_item()
        if len(self._stack) == DEEPEST:
            self._word = [opener]
            return
        is_object = opener == "{"
        beginning, ending = ("{", "}") if is_object else ("[", "]")
        self._stack.append(_Container(_CLOSERS[opener], is_object, ending))
        self.out.append(beginning)
        self._next = _Next.ITEM

    def _shut(self, closer: str) -> None:
        """Close the nearest container that `closer` fits, and any left open inside it."""
        if not any(container.closer == closer for container in reversed(self._stack)):
            self.repaired = True
            if not self._stack:
                self._fill()
            return
        while self._pop() != closer:
            self.repaired = True

    def _pop(self) -> str:
        self._fill()
        container = self._stack.pop()
        self.repaired |= self._next is _Next.ITEM and not container.empty and not self._python
        self._put(container.ending)
        self._end_item()
        return container.closer

    def _open_string(self, opening: str) -> None:
        self._begin_item()
        quote = opening.lstrip("r")
        if self._is_key:
            followers = ""
        elif self._python:
            followers = ",}])"
        else:
            followers = ",}]"
        self.repaired |= quote == "'" and not self._python
        self._string = String(self.out, quote, followers, python=self._python, raw=quote != opening)
        self.out.append('"')

    def _read_string(self, string: String, text: str, at: int, final: bool) -> int:
        at = string.read(text, at, final=final)
        self.repaired |= string.repaired
        if string.done:
            self._string = None
            self._end_item()
        # Whitespace after a lone string may have been held with its quote, so it always goes with it.
        if self.done and (space := _SPACE.match(text, at)):
            return space.end()
        return at

    def _read_word(self, word: list[str], text: str, at: int) -> int:
        found = _WORDS[self._python, self._is_key].match(text, at)
        assert found
        if found[0]:
            word.append(found[0])
        if found.end() < len(text):
            self._end_word(word)
        return found.end()

    def _end_word(self, word: list[str]) -> None:
        text = "".join(word).rstrip(" \t\r")
        if self._is_key:
            value = None
            self.repaired |= not self._bare_keys
        else:
            value = LITERALS.get(text) or number(text)
            self.repaired |= value is None or (value != text and not self._python)
        self.out.append(value or encode_basestring(text))
        self._word = None
        self._end_item()

    def _end_scalar(self) -> None:
        self._read(self._undecided, final=True)
        if self._word is not None:
            self._end_word(self._word)
        if self._string:
            self.repaired = True
            self.out.append('"')
            self._string = None
            self._end_item()
