"""Tokens as clients see them: text, true bytes, and OpenAI's logprob objects."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from msgspec import Raw, Struct, json

from logprobs.entries import MAX_NARROW, Entry


class _Alternative(Struct, gc=False):
    """An object of `top_logprobs`. Its `token` also holds the key `bytes`: see `_EncodedTokens`."""

    token: Raw
    logprob: float


class _Sampled(_Alternative, gc=False):
    """The object of a token of the output."""

    top_logprobs: list[_Alternative]


class _EncodedTokens(dict[int, Raw]):
    """For each token, made on first use: the JSON of its text and then of the key `bytes`, as one piece.

    msgspec copies that piece in as the value of `token`, which gives an object both keys at once. With five
    alternatives this saves 2.6 us, 3% of a token's whole cost in the front-end (`benchmarks.logprobs_cost`).
    """

    def __init__(self, token_text: "TokenText") -> None:
        self._token_text = token_text

    def __missing__(self, token_id: int) -> Raw:
        text, piece = self._token_text.name(token_id), self._token_text.piece(token_id)
        encoded = self[token_id] = Raw(b'%b,"bytes":%b' % (json.encode(text), json.encode(list(piece))))
        return encoded


class WideAlternatives:
    """The `top_logprobs` of a wide entry. Its objects are made only as they are encoded."""

    def __init__(self, encoded: _EncodedTokens, entry: Entry) -> None:
        self._encoded = encoded
        self._entry = entry

    def batches(self) -> Iterator[list[_Alternative]]:
        ids, values = self._entry.top_ids, self._entry.top_logprobs
        for at in range(0, len(ids), MAX_NARROW):
            tokens = map(self._encoded.__getitem__, ids[at : at + MAX_NARROW])
            yield list(map(_Alternative, tokens, values[at : at + MAX_NARROW]))

    def tolist(self) -> list[_Alternative]:
        return [alternative for batch in self.batches() for alternative in batch]


class TokenText:
    """Gives token ids the text and bytes that clients see. `pieces` has each token's bytes, by id."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._encoded = _EncodedTokens(self)

    @cached_property
    def as_ids(self) -> "TokenText":
        """A `TokenText` whose names and labels are `token_id:N`."""
        return _TokenIds(self._pieces)

    def piece(self, token_id: int) -> bytes:
        """The token's bytes. There are none past the tokenizer's vocabulary, where a model's is padded."""
        if token_id >= len(self._pieces):
            return b""
        return self._pieces[token_id]

    def text(self, token_id: int) -> str:
        """The token's text, with U+FFFD for part of a character."""
        return self.piece(token_id).decode(errors="replace")

    def name(self, token_id: int) -> str:
        """The `token` of a logprob object, which has the bytes beside it."""
        return self.text(token_id)

    def label(self, token_id: int) -> str:
        """A token's name where no bytes go with it: `bytes:\\xf0\\x9f` for part of a character."""
        piece = self.piece(token_id)
        try:
            return piece.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def offsets(self, token_ids: Iterable[int], text: str) -> list[int]:
        """Where each token starts in `text`. What the tokenizer added, such as BOS, takes no room."""
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        offsets, at = [], 0
        for token_id in token_ids:
            offsets.append(at)
            written = decode(self.piece(token_id))
            if text.startswith(written, at):
                at += len(written)
            elif written[0] == " " and text.startswith(written[1:], at):
                # SentencePiece puts a space before the first word, which the text doesn't have.
                at += len(written) - 1
        return offsets

    def objects(self, entries: Iterable[Entry]) -> list[Any]:
        """`{token, bytes, logprob, top_logprobs}` for each entry, ready for msgspec to encode.

        A wide entry gives a dict with `WideAlternatives`, whose `tolist` the encoder's `enc_hook` must call.
        """
        encoded = self._encoded.__getitem__
        objects: list[Any] = []
        for entry in entries:
            if len(entry.top_ids) > MAX_NARROW:
                sampled = {"token": encoded(entry.token_id), "logprob": entry.logprob}
                objects.append({**sampled, "top_logprobs": WideAlternatives(self._encoded, entry)})
                continue
            alternatives = list(map(_Alternative, map(encoded, entry.top_ids), entry.top_logprobs))
            objects.append(_Sampled(encoded(entry.token_id), entry.logprob, alternatives))
        return objects


class _TokenIds(TokenText):
    """Names each token by its id, for `return_tokens_as_token_ids`."""

    def name(self, token_id: int) -> str:
        return f"token_id:{token_id}"

    def label(self, token_id: int) -> str:
        return self.name(token_id)
