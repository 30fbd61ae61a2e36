"""Cuts a command line into options, in the ways that vLLM's parser allows."""

import re
from collections import deque
from dataclasses import dataclass, replace

from app.cli.spellings import FLAGS, find_flag
from app.cli.vllm_flags import Flag, Takes
from app.errors import StartupError

# As in argparse, these are values although they begin with a dash: a number, and text with a space.
_DASHED_VALUE = re.compile(r"-\d+|-\d*\.\d+|-|-[^=]* .*", re.DOTALL)
# One letter, and its value with nothing between: -O3, -n2, -qfp8.
_LETTER_AND_VALUE = re.compile(r"(-[Onqr])=?(.+)")


@dataclass(frozen=True)
class Option:
    """One use of a flag."""

    flag: Flag
    spelling: str
    values: tuple[str, ...] = ()
    # The place in a JSON flag that the value is for, as typed: `.a.b`, or `.a+` to add to a list.
    keys: str = ""
    # Whether the value came after `=`.
    is_attached: bool = False

    @property
    def is_off(self) -> bool:
        return self.spelling in self.flag.off_names

    def words(self) -> list[str]:
        """For vLLM's parser."""
        name = self.spelling + self.keys
        if len(self.values) == 1 and (self.is_attached or self.values[0].startswith("-")):
            return [f"{name}={self.values[0]}"]
        return [name, *self.values]


def read_options(words: list[str]) -> tuple[str | None, list[Option]]:
    """The model, which may stand anywhere that no flag claims it, and the options in their order."""
    model: str | None = None
    options: list[Option] = []
    rest = deque(word for word in words if word != "--")
    while rest:
        if _is_flag(rest[0]):
            options.append(_take_option(rest))
        elif model is None:
            model = rest.popleft()
        else:
            # The word isn't quoted, since it may be a key.
            place = options[-1].spelling if options else "the model's name"
            raise StartupError(f"There is a word too many after {place}. Are quotes or dashes missing?")
    return model, options


def named_option(typed: str) -> Option:
    """The option that `--name` or `--name.key` begins, still without values."""
    name, dot, keys = typed.partition(".")
    flag, spelling = find_flag(name)
    return Option(flag, spelling, keys=dot + keys)


def checked(option: Option) -> Option:
    takes, count = option.flag.takes, len(option.values)
    if takes is Takes.NOTHING and (count or option.keys):
        off = f" {option.flag.off_names[0]} turns it off." if option.flag.off_names else ""
        raise StartupError(f"{option.flag.name} takes no value.{off}")
    if takes is Takes.VALUE and count != 1:
        raise StartupError(f"{option.spelling}{option.keys} takes one value.")
    if takes is Takes.VALUES and not count and option.flag.name in FLAGS:
        raise StartupError(f"{option.spelling} takes one value or more.")
    return option


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not _DASHED_VALUE.fullmatch(word)


def _take_option(rest: deque[str]) -> Option:
    word = rest.popleft()
    if joined := _LETTER_AND_VALUE.fullmatch(word):
        word = f"{joined[1]}={joined[2]}"
    typed, equals, attached = word.partition("=")
    option = named_option("--optimization-level" if typed == "-O" else typed)
    values = [attached] if equals else _take_values(option, rest)
    return checked(replace(option, values=tuple(values), is_attached=bool(equals)))


def _take_values(option: Option, rest: deque[str]) -> list[str]:
    if option.keys and rest:
        return [rest.popleft()]  # After a dotted key, even a word with dashes is the value.
    most = {Takes.NOTHING: 0, Takes.VALUES: len(rest)}.get(option.flag.takes, 1)
    values: list[str] = []
    while rest and len(values) < most and not _is_flag(rest[0]):
        values.append(rest.popleft())
    return values
