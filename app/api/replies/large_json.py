"""Encodes a reply as JSON: at once, or in pieces if it is large.

One call to the encoder keeps the interpreter's lock until it is done, and needs the whole value and the whole
text in memory. Logprobs, token ids and vectors can run to hundreds of megabytes. So such a value is walked,
and its long lists are encoded a few hundred members at a time.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec import json

_BATCH = 256
# For members that are lists or maps themselves: how many values they may have in one batch.
_BATCH_VALUES = 2**13


class LongList:
    """A JSON list that is made as it is encoded. `write` makes its members from any run of `members`.

    `width` is the number of values in a member, such as a token's alternatives.
    """

    def __init__(
        self, members: Iterable[Any], write: Callable[[list[Any]], list[Any]] = list, width: int = 0
    ) -> None:
        self.members = members
        self.write = write
        self.batch_size = min(_BATCH_VALUES // (width + 1) + 1, _BATCH)


def _as_list(value: Any) -> list[Any]:
    """The list for a `LongList`, or for an array of Python's or numpy's."""
    return value.write(list(value.members)) if isinstance(value, LongList) else value.tolist()


encode = json.Encoder(enc_hook=_as_list).encode
_NESTED = (dict, list, LongList, array)


def json_pieces(value: Any) -> Iterator[bytes]:
    """The JSON of `value` in short pieces. Joined, they are what `encode` gives."""
    if isinstance(value, dict):
        yield b"{"
        for at, (key, member) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if at else b"", encode(str(key)))
            yield from json_pieces(member)
        yield b"}"
    elif isinstance(value, list) and value and isinstance(value[0], _NESTED):
        for at, member in enumerate(value):
            yield b"," if at else b"["
            yield from json_pieces(member)
        yield b"]"
    elif isinstance(value, list | array):
        yield from _list_pieces(_batches(value))
    elif isinstance(value, LongList):
        yield from _list_pieces(map(value.write, _batches(value.members, value.batch_size)))
    else:
        yield encode(value)


def _batches(members: Iterable[Any], size: int = _BATCH) -> Iterator[list[Any]]:
    rest = iter(members)
    while batch := list(islice(rest, size)):
        yield batch


def _list_pieces(batches: Iterable[list[Any]]) -> Iterator[bytes]:
    yield b"["
    for at, batch in enumerate(batches):
        yield (b"," if at else b"") + encode(batch)[1:-1]
    yield b"]"
