"""The two kinds of tokenizer, behind the few calls that a prompt needs."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from app.prompt.accelerated import accelerate
from app.prompt.guard import any_of

# Batch calls release the GIL, but wake a thread pool that costs more than a short text does.
_LONG_TEXT = 2048
_ANCHOR = f"\0{secrets.token_hex(6)}\0"


class PythonBackend:
    """Any tokenizer with transformers' `encode`. How it treats text around special tokens is unknown."""

    splits_exactly = False

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.strips_left: frozenset[str] = frozenset()
        self.strips_right: frozenset[str] = frozenset()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def encode_plain(self, texts: Sequence[str], *, at_start: bool) -> list[list[int]]:
        """Texts that follow a special token, or start the prompt. Special tokens in them are text."""
        return [self.encode(text, add_special_tokens=False) for text in texts]


class RustBackend:
    """A `tokenizers` tokenizer, which cuts text at added tokens and handles each stretch by itself."""

    def __init__(self, tokenizer: Tokenizer, special: Mapping[str, int]) -> None:
        # As transformers does on every call: a tokenizer.json may carry settings left from training.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._whole = tokenizer
        added = list(tokenizer.get_added_tokens_decoder().values())
        self.strips_left = frozenset(token.content for token in added if token.lstrip)
        self.strips_right = frozenset(token.content for token in added if token.rstrip)
        self.splits_exactly = _splits_exactly(added, special)
        serialized = tokenizer.to_str()
        self._plain = Tokenizer.from_str(serialized)
        self._plain.encode_special_tokens = True
        self._plain.add_tokens([AddedToken(_ANCHOR, normalized=False)])
        self.accelerated = accelerate(serialized, lambda texts: self._encode_plain(texts, at_start=False))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return _encode(self._whole, [text], add_special_tokens)[0]

    def encode_plain(self, texts: Sequence[str], *, at_start: bool) -> list[list[int]]:
        if self.accelerated is None:
            return self._encode_plain(texts, at_start)
        quick = self.accelerated.encode
        return [quick(text) or self._encode_plain([text], at_start)[0] for text in texts]

    def _encode_plain(self, texts: Sequence[str], at_start: bool) -> list[list[int]]:
        if at_start:
            return _encode(self._plain, texts, False)
        # Metaspace gives only the very start a prefix space, so a stand-in for the special token goes first.
        return [ids[1:] for ids in _encode(self._plain, [_ANCHOR + text for text in texts], False)]


def backend_for(tokenizer: Any, special: Mapping[str, int]) -> PythonBackend | RustBackend:
    rust = getattr(tokenizer, "backend_tokenizer", None)
    return RustBackend(rust, special) if isinstance(rust, Tokenizer) else PythonBackend(tokenizer)


def _encode(tokenizer: Tokenizer, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
    if sum(map(len, texts)) < _LONG_TEXT:
        return [tokenizer.encode(text, add_special_tokens=add_special_tokens).ids for text in texts]
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]


def _splits_exactly(added: Sequence[AddedToken], special: Mapping[str, int]) -> bool:
    """Whether the tokenizer finds a special token wherever it is spelled, and nowhere else."""
    flags = {token.content: token for token in added}
    for text in special:
        token = flags.get(text)
        if token is None or token.normalized or token.single_word or text != text.strip():
            return False
    whole = re.compile(any_of(special))
    beginnings = {text[:size] for text in special for size in range(1, len(text))}
    rivals = [token for token in added if token.content not in special and not token.normalized]
    return not any(
        token.single_word
        or whole.search(token.content)
        or any(token.content[start:] in beginnings for start in range(1, len(token.content)))
        for token in rivals
    )
