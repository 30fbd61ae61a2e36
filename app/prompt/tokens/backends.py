"""The two kinds of tokenizer, behind the few calls that a prompt needs."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tokenizers import AddedToken, Tokenizer

from app.prompt.tokens.fastokens_backend import load_fastokens
from app.prompt.tokens.patterns import any_of

# An added token of our own. It is random, so that no client can type it.
_STAND_IN = f"\0{secrets.token_hex(6)}\0"


class PythonBackend:
    """Any tokenizer with transformers' `encode`. How it treats text around special tokens is unknown."""

    splits_exactly = False
    strips_left = frozenset[str]()
    strips_right = frozenset[str]()

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def encode_plain(self, texts: Sequence[str], *, at_start: bool) -> list[list[int]]:
        return [self.encode(text, add_special_tokens=False) for text in texts]


class RustBackend:
    """A `tokenizers` tokenizer, which cuts text at added tokens and handles each stretch by itself."""

    def __init__(self, tokenizer: Tokenizer, special: Mapping[str, int]) -> None:
        # As transformers does on every call: a tokenizer.json may carry settings left from training.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer

        added = list(tokenizer.get_added_tokens_decoder().values())
        # The tokens that swallow the white space on that side of them.
        self.strips_left = frozenset(token.content for token in added if token.lstrip)
        self.strips_right = frozenset(token.content for token in added if token.rstrip)
        self.splits_exactly = _splits_exactly(added, special)

        # A copy that reads special tokens as ordinary text.
        serialized = tokenizer.to_str()
        self._plain = Tokenizer.from_str(serialized)
        self._plain.encode_special_tokens = True
        self._plain.add_tokens([AddedToken(_STAND_IN, normalized=False)])
        self.fastokens = load_fastokens(serialized, partial(self._encode_plain, at_start=False))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def encode_plain(self, texts: Sequence[str], *, at_start: bool) -> list[list[int]]:
        """Texts that start the prompt, or follow a special token. Special tokens in them are text."""
        if self.fastokens is None:
            return self._encode_plain(texts, at_start=at_start)
        encoded = []
        for text in texts:
            ids = self.fastokens.encode(text)
            if ids is None:
                (ids,) = self._encode_plain([text], at_start=at_start)
            encoded.append(ids)
        return encoded

    def _encode_plain(self, texts: Sequence[str], *, at_start: bool) -> list[list[int]]:
        if at_start:
            return [each.ids for each in self._plain.encode_batch_fast(texts, add_special_tokens=False)]
        # Metaspace gives only the very start a prefix space, so a stand-in for the special token goes first.
        preceded = [_STAND_IN + text for text in texts]
        return [each.ids[1:] for each in self._plain.encode_batch_fast(preceded, add_special_tokens=False)]


def backend_for(tokenizer: Any, special: Mapping[str, int]) -> PythonBackend | RustBackend:
    rust = getattr(tokenizer, "backend_tokenizer", None)
    if isinstance(rust, Tokenizer):
        return RustBackend(rust, special)
    return PythonBackend(tokenizer)


def _splits_exactly(added: Sequence[AddedToken], special: Mapping[str, int]) -> bool:
    """Whether the tokenizer finds a special token wherever it is spelled, and nowhere else."""
    added_by_text = {token.content: token for token in added}
    for text in special:
        token = added_by_text.get(text)
        if token is None or token.normalized or token.single_word or text != text.strip():
            return False

    # Other added tokens are matched in the same pass, so one that overlaps a special token may win.
    special_pattern = re.compile(any_of(special))
    beginnings = {text[:size] for text in special for size in range(1, len(text))}
    for token in added:
        if token.content in special or token.normalized:
            continue
        endings = {token.content[start:] for start in range(1, len(token.content))}
        if token.single_word or special_pattern.search(token.content) or endings & beginnings:
            return False
    return True
