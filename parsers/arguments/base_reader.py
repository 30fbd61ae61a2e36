"""What argument readers share: their interface, the mistakes that they note, and the JSON that they write."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from json.encoder import encode_basestring
from typing import Any, NamedTuple, TypeAlias

# Gives the JSON that a token's text adds, or None if the reader has to see that token.
Shortcut: TypeAlias = Callable[[str], str | None]


# In a call that can't be run, the member that has the text which was not read as arguments.
UNREAD_KEY = "$unread"


class ArgumentReader:
    """Reads one value as its text arrives, and appends strict JSON to `out`."""

    done = False  # The value is whole, and the text that follows is not its own.

    def __init__(self, out: list[str]) -> None:
        self.out = out

    @property
    def quoted(self) -> bool:
        """Whether it is inside a string that has escapes, where no marker counts."""
        return False

    @property
    def shortcut(self) -> Shortcut | None:
        """What turns a token's text into JSON, while the reader is in a string and holds nothing back."""
        return None

    @property
    def may_go_on(self) -> bool:
        """Whether a text or a container is open, so that ending it here might shorten it."""
        return True

    def write(self, text: str) -> int:
        """Read `text`, and return how much was read. That is all of it unless the reader is now done."""
        raise NotImplementedError

    def close(self) -> None:
        """End the value, and make its JSON whole."""
        raise NotImplementedError

    def cut(self) -> None:
        """Release what is held as the start of a JSON value, and close nothing: the output was cut off."""
        raise NotImplementedError


class Quoting(NamedTuple):
    """How a string with faulty quotes was written."""

    quote: str  # Empty for a bare word, and where the quotes are markers.
    has_end: bool


@dataclass(slots=True)
class Mistakes:
    """The mistakes in one call, by what they leave to guess. `machine/audit.py` checks the guesses."""

    # There is a mistake of any kind.
    found: bool = False
    # A bracket or a separator was supplied or dropped, so which container holds what is a guess.
    in_structure: bool = False
    # No reading accounts for all the text without inventing something.
    fatal: bool = False
    # Keys that were written outside the object in which they were put.
    moved_keys: set[str] = field(default_factory=set)
    # Strings that lack a quote, or hold one that is not escaped.
    misquoted: dict[str, Quoting] = field(default_factory=dict)
    # Bare values that lack their closer, each with the markup that was dropped in its place.
    unclosed: dict[str, str] = field(default_factory=dict)

    def note(self, is_mistake: bool = True) -> None:
        """Note a mistake that leaves nothing to guess."""
        self.found |= is_mistake

    def guess_structure(self) -> None:
        """Note that a bracket or a separator was supplied or dropped."""
        self.found = self.in_structure = True

    def move_key(self, key: str) -> None:
        """Note a key that was written outside the object in which it was put."""
        self.guess_structure()
        self.moved_keys.add(key)

    def guess_string(self, text: str, quote: str, *, has_end: bool) -> None:
        """Note a string with faulty quotes."""
        self.guess_structure()
        self.misquoted[text] = Quoting(quote, has_end)

    def guess_end(self, text: str, dropped: str = "") -> None:
        """Note a bare value that lacks its closer, and the markup that was `dropped` in its place."""
        self.found = True
        self.unclosed[text] = dropped

    def give_up(self) -> None:
        """Note a mistake that breaks the call."""
        self.found = self.fatal = True


class ContainerWriter:
    """Writes the brackets and keys of an object or an array, whose values others write."""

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


class ArgumentsWriter(ContainerWriter):
    """Writes the object of one call's arguments. `out` keeps all its JSON, and `take` gives what may be sent.

    A key is held until it is whole. From a key that comes a second time, everything is held until the call
    ends, so that a mere repetition can be left out. The last brace comes only if the call may be run.
    """

    def __init__(self) -> None:
        super().__init__([])
        self.mistakes = Mistakes()
        self.keys: set[str] = set()
        self.last_key: str | None = None
        # Text that stands where arguments were due, and is not yet among them.
        self.raw_texts: list[str] = []
        self._sent = 0
        # Where the member begins whose key is being read, and the first one whose key is a repetition.
        self._key_start: int | None = None
        self._repetition: int | None = None

    @property
    def is_held(self) -> bool:
        return self._key_start is not None or self._repetition is not None

    def add(self, key: str) -> None:
        self.open()
        self._note_key(key, len(self.out))
        super().add(key)

    def begin_key(self) -> None:
        """Hold what follows: a reader is about to write a key itself, after any comma."""
        self._key_start = len(self.out)

    def end_key(self) -> None:
        assert self._key_start is not None
        start, self._key_start = self._key_start, None
        self._note_key(json.loads("".join(self.out[start:]).removeprefix(",")), start)
        self.count += 1

    def take(self) -> str:
        """The JSON that may be sent and has not been yet."""
        end = self._repetition or self._key_start or len(self.out)
        text, self._sent = "".join(self.out[self._sent : end]), end
        return text

    def skip_shortcuts(self) -> None:
        """Count as sent what the parser has added to `out` itself."""
        if not self.is_held:
            self._sent = len(self.out)

    def value(self) -> dict[str, Any] | None:
        """The object so far. None if it gives one key two values, at any depth."""
        self.open()
        try:
            return json.loads("".join(self.out) + "}", object_pairs_hook=_unambiguous)
        except _Ambiguous:
            return None

    def close_as(self, value: dict[str, Any]) -> None:
        """End a call that may be run, with each key once."""
        if self._repetition is not None:
            del self.out[self._repetition :]
            self._repetition = None
            sent = json.loads("".join(self.out) + "}")
            rest = {key: item for key, item in value.items() if key not in sent}
            if rest:
                self.out.append(", " + json.dumps(rest, ensure_ascii=False)[1:-1])
        self.close()

    def leave_open(self) -> None:
        """End a call that can't be run. Nothing is lost, and no JSON reader takes it for a whole object."""
        self.open()
        if self.raw_texts:
            self.add(UNREAD_KEY)
            self.out.append('"' + escape("\n".join(self.raw_texts)))
        self._key_start = self._repetition = None

    def _note_key(self, key: str, start: int) -> None:
        if key in self.keys and self._repetition is None:
            self.mistakes.note()
            self._repetition = start
        self.keys.add(key)
        self.last_key = key


def escape(text: str) -> str:
    """The text as it stands inside a JSON string."""
    return encode_basestring(text)[1:-1]


class _Ambiguous(Exception):
    """An object gives one key two values."""


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The object of these pairs. Raises `_Ambiguous` if a key has two different values."""
    value = dict(pairs)
    # By their spelling, since Python takes 1 and true for equal.
    if len(value) < len(pairs) and any(
        item is not value[key] and repr(item) != repr(value[key]) for key, item in pairs
    ):
        raise _Ambiguous
    return value
