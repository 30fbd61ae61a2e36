"""What the machine asks of an argument reader."""

from collections.abc import Callable
from json.encoder import encode_basestring
from typing import TypeAlias

# Gives the JSON that a token's text adds, or None if the reader has to see that token.
Shortcut: TypeAlias = Callable[[str], str | None]


class Reader:
    """Appends strict JSON to `out` as text arrives."""

    done = False  # The value is whole, and the text that follows is not its own.
    repaired = False

    def __init__(self, out: list[str]) -> None:
        self.out = out

    @property
    def quoted(self) -> bool:
        """Inside a string that has escapes, where no marker counts."""
        return False

    @property
    def shortcut(self) -> Shortcut | None:
        """Set while the reader is in a string and holds nothing back."""
        return None

    def write(self, text: str) -> int:
        """Returns how much of `text` was read, which is all of it unless the reader is now done."""
        raise NotImplementedError

    def close(self) -> None:
        """The value is over: make it whole."""
        raise NotImplementedError

    def cut(self) -> None:
        """The output was cut off: release what is held, and close nothing."""
        raise NotImplementedError


class Unreadable(Reader):
    """Passes on the rest of a call that stays unfinished, so that no text is lost."""

    def __init__(self, out: list[str]) -> None:
        super().__init__(out)
        out.append(", ")

    def write(self, text: str) -> int:
        self.out.append(text)
        return len(text)

    def close(self) -> None:
        pass

    def cut(self) -> None:
        pass


def escape(text: str) -> str:
    return encode_basestring(text)[1:-1]
