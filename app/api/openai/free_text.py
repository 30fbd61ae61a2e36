"""A custom tool's input. The model writes it as a function's one argument, and the client gets it bare."""

import re

from msgspec import DecodeError, json

_HEAD = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_HEAD = 64
# Stops at the closing quote, and before an escape or a surrogate pair that is not all there yet.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4})*+')


class FreeText:
    def __init__(self) -> None:
        self._held: list[str] = []
        self._start = ""
        self._inside = self._ended = False

    def feed(self, arguments: str) -> str:
        """More of the input, from more of the arguments."""
        if self._ended:
            return ""
        self._held.append(arguments)
        if not self._inside and not self._find_head(arguments):
            return ""
        text = "".join(self._held)
        whole = _WHOLE_CHARACTERS.match(text)
        assert whole
        rest = text[whole.end() :]
        self._held, self._ended = [rest], rest.startswith('"')
        return json.decode(f'"{whole[0]}"', type=str)

    def finish(self) -> str:
        """The input of a call that didn't begin with `input`: its likeliest string, or else its JSON."""
        if self._inside:
            return ""
        written = "".join(self._held)
        try:
            arguments = json.decode(written, type=dict)
        except (DecodeError, RecursionError):
            return written
        value = next(iter(arguments.values()), "") if len(arguments) < 2 else arguments.get("input")
        return value if isinstance(value, str) else written

    def _find_head(self, arguments: str) -> bool:
        self._start += arguments[: _LONGEST_HEAD - len(self._start)]
        if head := _HEAD.match(self._start):
            self._held, self._inside = ["".join(self._held)[head.end() :]], True
        return self._inside


def free_text(arguments: str) -> str:
    reader = FreeText()
    return reader.feed(arguments) + reader.finish()
