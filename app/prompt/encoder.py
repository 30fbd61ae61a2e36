"""Prompt text to token ids, one stretch between special tokens at a time, so that stretches can be cached."""

import math
import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from app.prompt.backends import backend_for
from app.prompt.cache import IdCache, Ids
from app.prompt.guard import MASK, any_of, unmask
from app.prompt.types import TooMuchWork
from parsers import Vocabulary

CACHE_BYTES = 128 * 2**20
# What Rust calls white space. Python's `strip` takes U+001C to U+001F as well.
_WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001)))).replace("\x1c\x1d\x1e\x1f", "")


class Encoder:
    def __init__(self, tokenizer: Any, special: Mapping[str, int], cache_bytes: int = CACHE_BYTES) -> None:
        self.backend = backend_for(tokenizer, special)
        self.special = special
        # The unknown token is what ordinary text becomes when the vocabulary lacks a character.
        unknown = getattr(tokenizer, "unk_token_id", None)
        if unknown == getattr(tokenizer, "eos_token_id", None):
            unknown = None
        self._spellings = {token_id: text for text, token_id in special.items() if token_id != unknown}
        self._letters: dict[int, list[int]] = {}
        self._split = re.compile(f"({any_of(special)})").split
        self._after_token = IdCache(cache_bytes)
        self._at_start = IdCache(cache_bytes // 4)
        self._packed = {text: array("i", [token_id]).tobytes() for text, token_id in special.items()}

    def encode(self, text: str, most_new: float = math.inf) -> "array[int]":
        """Special tokens in `text` become their ids, and masked ones become ordinary text.

        Raises `TooMuchWork` instead of tokenizing more than `most_new` characters that aren't cached.
        """
        pieces = self._split(text)
        if not self.backend.splits_exactly and MASK not in text:
            if len(text) > most_new:
                raise TooMuchWork
            ids = self.backend.encode(text, add_special_tokens=False)
            # Any more were made by the tokenizer's normalizer, out of look-alike characters.
            if self._count_special(ids) <= self._count_special(map(self.special.__getitem__, pieces[1::2])):
                return array("i", ids)
        return self._encode_pieces(pieces[::2], pieces[1::2], most_new)

    def _count_special(self, ids: Iterable[int]) -> int:
        return sum(map(self._spellings.__contains__, ids))

    def _encode_pieces(self, stretches: list[str], tokens: list[str], most_new: float) -> "array[int]":
        if self.backend.strips_left or self.backend.strips_right:
            self._strip(stretches, tokens)
        parts = self._look_up(stretches[:1], most_new, at_start=True) * (2 * len(tokens) + 1)
        parts[1::2] = map(self._packed.__getitem__, tokens)
        parts[2::2] = self._look_up(stretches[1:], most_new, at_start=False)
        return array("i", b"".join(parts))

    def _strip(self, stretches: list[str], tokens: list[str]) -> None:
        for position, token in enumerate(tokens):
            if token in self.backend.strips_left:
                stretches[position] = stretches[position].rstrip(_WHITE_SPACE)
            if token in self.backend.strips_right:
                stretches[position + 1] = stretches[position + 1].lstrip(_WHITE_SPACE)

    def _look_up(self, stretches: Sequence[str], most_new: float, *, at_start: bool) -> list[Ids]:
        cache = self._at_start if at_start else self._after_token
        found = cache.get_all(stretches)
        if None not in found:
            return found  # type: ignore[return-value]
        new = {text: b"" for text, ids in zip(stretches, found, strict=True) if ids is None}
        if sum(map(len, new)) > most_new:
            raise TooMuchWork
        encoded = self.backend.encode_plain(list(map(unmask, new)), at_start=at_start)
        for text, fresh in zip(new, encoded, strict=True):
            new[text] = array("i", self._spell_out(fresh)).tobytes()
            cache.put(text, new[text])
        return [new[text] if ids is None else ids for text, ids in zip(stretches, found, strict=True)]

    def _spell_out(self, ids: list[int]) -> list[int]:
        """Some tokenizers find a special token even in plain text. It is then written letter by letter."""
        if self._spellings.keys().isdisjoint(ids):
            return ids
        return [plain for token_id in ids for plain in self._letters.get(token_id) or self._spell(token_id)]

    def _spell(self, token_id: int) -> list[int]:
        if token_id not in self._spellings:
            return [token_id]
        letters = self.backend.encode_plain(list(self._spellings[token_id]), at_start=False)
        self._letters[token_id] = [letter_id for letter in letters for letter_id in letter]
        return self._letters[token_id]


@lru_cache(maxsize=2)
def encoder_for(tokenizer: Any, vocabulary: Vocabulary) -> Encoder:
    """Builders over one tokenizer share an encoder, which takes seconds to make for a large vocabulary."""
    special = {text: at for text, at in vocabulary.added.items() if text and at in vocabulary.special}
    return Encoder(tokenizer, special)
