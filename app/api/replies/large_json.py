"""Encodes a reply as JSON: at once, or in pieces if it is large.

One call to the encoder keeps the interpreter's lock until it is done, and needs the whole value and the whole
text in memory. Logprobs, token ids and vectors can run to hundreds of megabytes. So such a value is walked,
and its long lists are encoded a few hundred members at a time.
"""

from array import array
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from msgspec import Raw, json

from logprobs import MAX_NARROW
from logprobs.token_text import WideAlternatives

_BATCH = 256
# For members that are lists or maps themselves: how many values they may have in one batch.
_BATCH_VALUES = 2**13
_BASE64_SLICE_BYTES = 2**16


class LongList:
    """A JSON list that is made as it is encoded. `write` makes its members from any run of `members`.

    `width` is the number of values in a member, such as a token's alternatives. A wide member is walked too.
    """

    def __init__(
        self, members: Iterable[Any], write: Callable[[list[Any]], list[Any]] = list, width: int = 0
    ) -> None:
        self.members = members
        self.write = write
        self.batch_size = min(_BATCH_VALUES // (width + 1) + 1, _BATCH)
        self.is_wide = width > MAX_NARROW


class LongMap:
    """A JSON object that is made as it is encoded. `items` gives its keys, each once, with their values."""

    def __init__(self, items: Callable[[], Iterable[tuple[Any, Any]]]) -> None:
        self.items = items


class LongBase64:
    """A JSON string that is made as it is encoded: the base64 of `parts`, one after another."""

    def __init__(self, parts: Sequence[bytes | memoryview]) -> None:
        self._parts = parts

    def pieces(self) -> Iterator[bytes]:
        yield b'"'
        held = b""  # Base64 takes three bytes at a time.
        for part in self._parts:
            for start in range(0, len(part), _BASE64_SLICE_BYTES):
                data = held + part[start : start + _BASE64_SLICE_BYTES]
                end = len(data) - len(data) % 3
                held = data[end:]
                yield b64encode(data[:end])
        yield b64encode(held) + b'"'


def _made(value: Any) -> Any:
    """The whole of a value that is made as it is encoded, or the list for an array of Python's or numpy's."""
    if isinstance(value, LongList):
        return value.write(list(value.members))
    if isinstance(value, LongBase64):
        return Raw(b"".join(value.pieces()))
    return dict(value.items()) if isinstance(value, LongMap) else value.tolist()


encode = json.Encoder(enc_hook=_made).encode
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
        yield from _walked(value)
    elif isinstance(value, list | array):
        yield from _list_pieces(_batches(value))
    elif isinstance(value, LongList):
        batches = map(value.write, _batches(value.members, value.batch_size))
        yield from _walked(chain.from_iterable(batches)) if value.is_wide else _list_pieces(batches)
    elif isinstance(value, WideAlternatives):
        yield from _list_pieces(value.batches())
    elif isinstance(value, LongMap):
        yield from _list_pieces(map(dict, _batches(value.items())), b"{", b"}")
    elif isinstance(value, LongBase64):
        yield from value.pieces()
    else:
        yield encode(value)


def _batches(members: Iterable[Any], size: int = _BATCH) -> Iterator[list[Any]]:
    rest = iter(members)
    while batch := list(islice(rest, size)):
        yield batch


def _walked(members: Iterable[Any]) -> Iterator[bytes]:
    yield b"["
    for at, member in enumerate(members):
        if at:
            yield b","
        yield from json_pieces(member)
    yield b"]"


def _list_pieces(batches: Iterable[Any], opener: bytes = b"[", closer: bytes = b"]") -> Iterator[bytes]:
    yield opener
    for at, batch in enumerate(batches):
        yield (b"," if at else b"") + encode(batch)[1:-1]
    yield closer
