"""The bytes that each token stands for."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies spell the other bytes with the characters from U+0100 on.
_BYTE_OF = {256 + i: byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


@dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    """A tokenizer's tokens: each one's bytes, the ids of added ones by text, and the ids of special ones.

    Parsers share compiled tables by a vocabulary's identity, so make one for each tokenizer and keep it.
    """

    pieces: list[bytes]
    added: Mapping[str, int] = field(default_factory=dict)
    special: frozenset[int] = frozenset()

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> Self:
        """Read a transformers tokenizer, or one of vLLM's wrappers."""
        if hasattr(tokenizer, "mistral"):
            return cls._from_mistral(tokenizer.mistral.instruct_tokenizer.tokenizer)
        ids: dict[str, int] = tokenizer.get_vocab()
        if hasattr(tokenizer, "sp"):  # A bare SentencePiece model, whose control pieces are the special ones.
            controls = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
            pieces = [_sentencepiece(token) for token in sorted(ids, key=ids.__getitem__)]
            return cls(pieces, controls, frozenset(controls.values()))
        added_tokens = tokenizer.added_tokens_decoder
        size = max([*ids.values(), *added_tokens]) + 1
        pieces = [b""] * size
        to_bytes = _byte_level if _is_byte_level(tokenizer, ids) else _sentencepiece
        for token, token_id in ids.items():
            pieces[token_id] = to_bytes(token)
        added = {}
        for token_id, token in added_tokens.items():
            # Some SentencePiece vocabularies list their runs of spaces among the added tokens.
            if token.content.strip("▁"):
                pieces[token_id] = token.content.encode()
                added[token.content] = token_id
        flagged = {token_id for token_id, token in added_tokens.items() if token.special}
        return cls(pieces, added, frozenset(flagged | set(tokenizer.all_special_ids)))

    @classmethod
    def _from_mistral(cls, inner: Any) -> Self:
        ids = range(inner.n_words)
        added = {inner.id_to_piece(i): i for i in ids if inner.is_special(i)}
        piece: Callable[[int], bytes] = getattr(
            inner, "id_to_byte_piece", lambda i: _sentencepiece(inner.id_to_piece(i))
        )
        pieces = [inner.id_to_piece(i).encode() if inner.is_special(i) else piece(i) for i in ids]
        return cls(pieces, added, frozenset(added.values()))


# Each byte is a token, so `text.encode()` gives a parser the ids of any text.
SINGLE_BYTES = Vocabulary([bytes([byte]) for byte in range(256)])


def _is_byte_level(tokenizer: Any, ids: Mapping[str, int]) -> bool:
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    if decoder is None:
        return "Ġ" in ids and "Ċ" in ids and "<0x0A>" not in ids
    state = json.loads(decoder.__getstate__())
    return any(step["type"] == "ByteLevel" for step in state.get("decoders", [state]))


def _byte_level(token: str) -> bytes:
    try:
        return token.translate(_BYTE_OF).encode("latin-1")
    except UnicodeEncodeError:  # Outside the byte alphabet: the decoder passes such a token through.
        return token.encode()


def _sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    if byte:
        return bytes.fromhex(byte[1])
    return token.replace("▁", " ").encode()
