"""Reads one JSON or Python value, however it is miswritten. Valid JSON passes through unchanged.

What has been streamed can't be taken back, so the reader writes only what stays right whatever follows. It
keeps the open containers on a stack, and knows what must come next. Where the model writes something else,
the reader supplies what is missing or drops what is stray. A comma is written only once an item follows it,
and a bare word only once it is whole. Whatever the text, the result is JSON, and `Mistakes` says how much of
it is a guess.
"""

import json
import re
from dataclasses import dataclass
from enum import Enum, auto
from json.encoder import encode_basestring

from parsers.arguments.base_reader import ArgumentReader, ArgumentsWriter, Mistakes, Shortcut, escape
from parsers.arguments.scalars import LITERALS, StringReader, number, unfinished_value

# Deeper brackets are read as text, since JSON libraries refuse deep nesting.
MAX_DEPTH = 100
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_BRACKET = re.compile(r"[(\[{]")
_SPACE = re.compile(r"[ \t\r\n]+")
_QUOTE = re.compile("[\"']")
_PYTHON_QUOTE = re.compile("r?(\"{3}|'{3}|[\"'])")
_UNFINISHED_QUOTE = re.compile("r?(\"{0,2}|'{0,2})\\Z")
# An item of a list that may prove to be a key, quoted or bare. If it is one, the match ends with its colon.
_QUOTED_KEY = re.compile(r"""(["'])([\w.$-]{0,64})(?:\Z|\1\s{0,16}(?::|\Z))""")
_BARE_KEY = re.compile(r"()([^\W\d][\w.$-]{0,64}) {0,16}(?:[:=]|\Z)")
_WORDS = {
    # By whether the dialect is Python's and whether the word is a key.
    (False, False): re.compile(r'[^,}\]"\n]*'),
    (False, True): re.compile(r'[^,}\]"\n:=]*'),
    (True, False): re.compile(r"""[^,}\])"'\n]*"""),
    (True, True): re.compile(r"""[^,}\])"'\n:=]*"""),
}


class _Next(Enum):
    """What must come next in the innermost container."""

    ITEM = auto()
    COLON = auto()
    VALUE = auto()
    COMMA = auto()


@dataclass(slots=True)
class _Container:
    """An object or an array that is open."""

    closer: str  # As the model writes it.
    is_object: bool
    ending: str  # The JSON that is written for the closer.
    empty: bool = True


class LiteralReader(ArgumentReader):
    """Reads a value of any type.

    `python` admits Python's literals, and `bare_keys` unquoted keys. Otherwise both are read, but as
    mistakes.
    """

    def __init__(
        self, out: list[str], mistakes: Mistakes, *, python: bool = False, bare_keys: bool = False
    ) -> None:
        super().__init__(out)
        self._mistakes = mistakes
        self._bare_keys = bare_keys
        self._python = python
        self._stack: list[_Container] = []
        # The object whose members these are, after `enter`.
        self._arguments: ArgumentsWriter | None = None
        self._next = _Next.VALUE
        self._is_key = False
        self._string: StringReader | None = None
        self._string_start = 0  # Its place in `out`.
        self._lacks_opening_quote = False
        self._word: list[str] | None = None
        # The last key or value was a bare word, and no number or literal.
        self._after_word = False
        self._raw = False
        self._undecided = ""
        # Whitespace waits with the comma before it, which is written only once an item follows.
        self._space = ""

    @property
    def quoted(self) -> bool:
        if self._string:
            return not self._undecided.startswith(self._string.quote)
        held = self._undecided
        return held.startswith(("'", '"')) and held[0] not in held[1:]

    @property
    def shortcut(self) -> Shortcut | None:
        if self._raw:
            return escape
        if self._string and not self._undecided:
            return self._string.shortcut
        return None

    @property
    def may_go_on(self) -> bool:
        if self._word is not None:
            word = "".join(self._word).strip()
            if not (word in LITERALS or number(word)):
                return True
        return self.in_string or len(self._stack) > (self._arguments is not None)

    def write(self, text: str) -> int:
        if self._raw:
            self.out.append(escape(text))
            return len(text)
        held = len(self._undecided)
        at = self._read(self._undecided + text, final=False)
        if self.done:
            return max(at - held, 0)
        return len(text)

    def begins_object(self, character: str) -> bool:
        return character == "{" or (character == "(" and self._python)

    def enter(self, opener: str, arguments: ArgumentsWriter) -> None:
        """Read further members of `arguments`, which writes its own braces."""
        arguments.open()
        self._arguments = arguments
        self._stack.append(_Container(_CLOSERS[opener], is_object=True, ending="", empty=not arguments.count))
        self._next = _Next.ITEM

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
        return self._next is not _Next.COMMA and not self._undecided

    def end_string(self) -> None:
        """End a string that lacks one of its quotes. Without the opening one, it has been read as a word."""
        self._read(self._undecided, final=True)
        if self._raw:
            self._end_quoted("", has_end=False, is_guess=True)
        elif self._word is not None:
            text, self._word = "".join(self._word), None
            self._mistakes.guess_string(text, "", has_end=True)
            if self._after_word:
                self._mistakes.give_up()  # The string may have begun with that word.
            self.out.append(encode_basestring(text))
            self._end_item()
        else:
            self._end_scalar()

    def toggle_string(self) -> None:
        """Begin or end a string whose quotes are markers and whose text has no escapes."""
        if self._raw:
            self._end_quoted("", has_end=True, is_guess=self._lacks_opening_quote)
            return
        self._end_scalar()
        if not self.done:
            self._after_word &= self._next is not _Next.COLON  # The marker shows where a key ends.
            self._begin_quoted()
            self._raw = True

    def supply_opening_quote(self) -> None:
        """Note that the string which has just begun had no opening quote."""
        self._lacks_opening_quote = True

    def close(self) -> None:
        if self._raw:
            self.end_string()
        self._end_scalar()
        if not self.done and not self._stack:
            self._fill_missing_value()
        while self._stack:
            self._mistakes.guess_structure()
            self._pop()

    def cut(self) -> None:
        self._read(self._undecided, final=True)
        if self._word is not None:
            text = "".join(self._word)
            self.out.append('"' + escape(text) if self._is_key else unfinished_value(text))

    def _read(self, text: str, final: bool) -> int:
        """Read as much of `text` as can be decided, and return how much. If `final`, no more will come."""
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
        """Read what stands at `at` between words and strings, and return where to read on."""
        if space := _SPACE.match(text, at):
            self._space = (self._space + space[0])[:64]
            return space.end()
        if self._python and not final and _UNFINISHED_QUOTE.match(text, at):
            return at
        if key := self._key_in_list(text, at):
            if key[0][-1] in ":=":
                self._close_lists_before(key[2])
            elif not final:
                return at
        if self._next is _Next.COLON and self._after_word and text[at] == '"':
            self._mistakes.guess_structure()  # The key lacks its opening quote.
            return at + 1
        if opening := (_PYTHON_QUOTE if self._python else _QUOTE).match(text, at):
            self._open_string(opening[0])
            return opening.end()
        self._read_character(text[at])
        return at + 1

    def _read_character(self, character: str) -> None:
        if character in "{[" or (character == "(" and self._python):
            self._open(character)
        elif character in "}]" or (character == ")" and self._python):
            self._close_container(character)
        elif character == ",":
            self._comma()
        elif self._next is _Next.COLON and character in ":=":
            self._mistakes.note(character == "=" and not self._python)
            self._put(":")
            self._after_word = False
            self._next = _Next.VALUE
        else:
            self._begin_item()
            self._word = [character]

    def _key_in_list(self, text: str, at: int) -> re.Match[str] | None:
        """A key, or what may yet be one, where an item of a list inside an object is due."""
        if not self._stack or self._stack[-1].is_object or not any(each.is_object for each in self._stack):
            return None
        return _QUOTED_KEY.match(text, at) or (_BARE_KEY.match(text, at) if self._bare_keys else None)

    def _close_lists_before(self, key: str) -> None:
        self._mistakes.move_key(key)
        while not self._stack[-1].is_object:
            self._pop()

    def _put(self, text: str) -> None:
        self.out.append(self._space + text)
        self._space = ""

    def _begin_item(self) -> None:
        """Write the punctuation that a key or a value needs before it."""
        self._is_key = self._wants_key()
        if self._next in (_Next.COLON, _Next.COMMA):
            self._mistakes.guess_structure()
            if self._after_word:
                self._mistakes.give_up()  # Nothing shows that the word ended there.
        if self._is_key and self._arguments and len(self._stack) == 1:
            self._arguments.begin_key()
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
        self._after_word = False
        if self._is_key and self._arguments and len(self._stack) == 1:
            self._arguments.end_key()
        self._next = _Next.COLON if self._is_key else _Next.COMMA
        self._is_key = False
        self.done = not self._stack

    def _fill_missing_value(self) -> None:
        """Keep the JSON valid where a key has no value. No call with such an invented one is run."""
        if self._next in (_Next.COLON, _Next.VALUE):
            self._mistakes.give_up()
            self._begin_item()
            self.out.append("null")
            self._end_item()

    def _comma(self) -> None:
        self._mistakes.note(self._next is _Next.ITEM)
        self._fill_missing_value()
        self._next = _Next.ITEM

    def _open(self, opener: str) -> None:
        if self._wants_key():
            is_doubled = opener == "{" and self._stack[-1].empty
            is_next_item = opener == "{" and len(self._stack) > 1 and not self._stack[-2].is_object
            self._mistakes.guess_structure()
            if is_doubled:
                return
            if not is_next_item:
                self._mistakes.give_up()
                return
            self._pop()
        self._begin_item()
        if len(self._stack) == MAX_DEPTH:
            self._mistakes.give_up()
            self._word = [opener]
            return
        is_object = opener == "{"
        beginning, ending = ("{", "}") if is_object else ("[", "]")
        self._stack.append(_Container(_CLOSERS[opener], is_object, ending))
        self.out.append(beginning)
        self._next = _Next.ITEM

    def _close_container(self, closer: str) -> None:
        """Close the nearest container that `closer` fits, and any left open inside it."""
        if not any(container.closer == closer for container in reversed(self._stack)):
            self._mistakes.guess_structure()
            if not self._stack:
                self._fill_missing_value()
            return
        while self._pop() != closer:
            self._mistakes.guess_structure()

    def _pop(self) -> str:
        self._fill_missing_value()
        container = self._stack.pop()
        self._mistakes.note(self._next is _Next.ITEM and not container.empty and not self._python)
        self._put(container.ending)
        self._end_item()
        return container.closer

    def _begin_quoted(self) -> None:
        self._begin_item()
        self._string_start = len(self.out)
        self.out.append('"')

    def _end_quoted(self, quote: str, *, has_end: bool, is_guess: bool) -> None:
        self.out.append('"')
        if is_guess and self._is_key:
            self._mistakes.give_up()
        elif is_guess:
            text = json.loads("".join(self.out[self._string_start :]))
            self._mistakes.guess_string(text, quote, has_end=has_end)
        self._string = None
        self._raw = self._lacks_opening_quote = False
        self._end_item()

    def _open_string(self, opening: str) -> None:
        self._begin_quoted()
        quote = opening.lstrip("r")
        if self._is_key:
            followers = ""
        elif self._python:
            followers = ",}])"
        else:
            followers = ",}]"
        self._mistakes.note(quote == "'" and not self._python)
        self._string = StringReader(self.out, quote, followers, python=self._python, raw=quote != opening)

    def _read_string(self, string: StringReader, text: str, at: int, final: bool) -> int:
        at = string.read(text, at, final=final)
        self._mistakes.note(string.has_bad_escapes)
        if string.done:
            self._end_quoted(string.quote, has_end=True, is_guess=string.holds_own_quote)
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
        value = None if self._is_key else LITERALS.get(text) or number(text)
        if self._is_key:
            self._mistakes.note(not self._bare_keys)
            if _BRACKET.search(text):
                self._mistakes.give_up()
        elif value is None:
            self._mistakes.guess_string(text, "", has_end=False)
        else:
            self._mistakes.note(value != text and not self._python)
        self.out.append(value or encode_basestring(text))
        self._word = None
        self._end_item()
        self._after_word = value is None

    def _end_scalar(self) -> None:
        self._read(self._undecided, final=True)
        if self._word is not None:
            self._end_word(self._word)
        if self._string:
            self._end_quoted(self._string.quote, has_end=False, is_guess=True)
