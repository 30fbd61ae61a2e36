"""Finds markers among token ids on the device, however the model cut them into tokens.

A marker that is plain text merges with its neighbours (`.</`, `think`, `>\\n\\n`), so ids alone miss it.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch

from app.processors.interface import upload

_WHITESPACE_PIECE = re.compile(r"[\sĠĊĉč▁]|<0x(09|0A|0D|20)>")


class Spellings:
    """Each token as the vocabulary spells it. Joined spellings stand for joined text."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
        blanks = {
            piece
            for token, piece in pieces.items()
            if _WHITESPACE_PIECE.fullmatch(piece) and not tokenizer.decode([token]).strip()
        }
        self._blank = re.compile("|".join([r"\s", *map(re.escape, sorted(blanks))]))
        added = {token for piece, token in tokenizer.get_added_vocab().items() if self.ink(piece)}
        self.added = added.union(tokenizer.all_special_ids)
        # An added token gets a character of its own, because the same text in ordinary tokens isn't it.
        self.texts = [
            _own_character(token) if token in self.added or token not in pieces else pieces[token]
            for token in range(vocab_size)
        ]

    def join(self, token_ids: Sequence[int]) -> str:
        # SentencePiece puts this mark before any text that it encodes alone.
        return "".join(self.texts[token] for token in token_ids).removeprefix("▁")

    def ink(self, text: str) -> int:
        """How many characters are not whitespace."""
        return len(self._blank.sub("", text))


def _own_character(token: int) -> str:
    return chr(0x10FFFF - token)


class Matcher:
    """An automaton over tokens. A state is the start of a marker that the text ends with, or `found`."""

    def __init__(self, markers: Sequence[str], spellings: Spellings, device: torch.device) -> None:
        self._markers = markers
        self._depth = max(map(len, markers))
        self.prefixes = sorted({marker[:end] for marker in markers for end in range(len(marker))}, key=len)
        self.found = len(self.prefixes)
        relevant = self._relevant(spellings.texts)
        # Column 0 serves all other tokens, and the entry after the last token serves the padding id -1.
        columns = {text: column for column, text in enumerate(relevant, 1)}
        self._columns = upload([*(columns.get(text, 0) for text in spellings.texts), 0], device)
        table = [[0, *(self._state(prefix + text) for text in relevant)] for prefix in [*self.prefixes, ""]]
        self._table = upload(table, device)

    def states(self, tokens: torch.Tensor) -> torch.Tensor:
        """For `[rows, n]` tokens, the `[rows, n + 1]` states before the first and after each."""
        columns = self._columns[tokens]
        states = columns.new_zeros((tokens.shape[0], tokens.shape[1] + 1))
        # A state depends on no more tokens than a marker has characters, so all positions advance together.
        for _ in range(self._depth):
            states[:, 1:] = self._table[states[:, :-1], columns]
        return states

    def _relevant(self, texts: Sequence[str]) -> list[str]:
        heads = tuple(self.prefixes[1:])
        tails = tuple(marker[start:] for marker in self._markers for start in range(1, len(marker)))
        edged = {text for text in texts if text.endswith(heads) or text.startswith(tails)}
        nested = {text for marker in self._markers for text in texts if text in marker or marker in text}
        return sorted(edged | nested)

    def _state(self, text: str) -> int:
        if any(marker in text for marker in self._markers):
            return self.found
        return max(state for state, prefix in enumerate(self.prefixes) if text.endswith(prefix))
