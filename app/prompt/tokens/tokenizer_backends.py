"""The tokenizer libraries, behind the few calls that a prompt needs.

Fast path: `fastokens` encodes new text where it gives the same ids as `tokenizers`. That saves 1.0 ms (16%)
of an agent's request, on average over a conversation.
"""

import json
import re
import secrets
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import fastokens
from tokenizers import AddedToken, Tokenizer
from tokenizers.models import BPE

from app.json_types import JsonObject
from app.prompt.tokens.escaping import SLICE, any_of, beginnings_of

# An added token of our own. It is random, so that no client can type it.
_STAND_IN = f"\0{secrets.token_hex(6)}\0"
# What a normalizer changes if it folds width, case or accents, or drops control characters.
_FOLDED = "＜É\x01"
# Texts on which `fastokens` has to agree with `tokenizers`.
_SAMPLES = (
    "We'll see: IT'S 1234567.89, isn't it?!\r\n\r\n\tdef f(x):\n        return {'a': [x]}  \n \n",
    " naïve Ελλάδα Москва 港の潮 항구 مرفأ बंदरगाह ท่าเรือ 🙂‍↔️ ½ ٣٤ ſK\x00\x1c\x85\xa0\u2028\u3000x",
    "".join(map(chr, range(0x250))),
    "a" * 300 + " " * 70 + "=" * 90 + "\n" * 40 + "camelCaseHTTPServer/path//to",
)


def backend_for(tokenizer: Any, special: Mapping[str, int]) -> "PythonBackend | RustBackend":
    if isinstance(getattr(tokenizer, "backend_tokenizer", None), Tokenizer):
        return RustBackend(tokenizer, special)
    return PythonBackend(tokenizer)


class PythonBackend:
    """Any tokenizer with transformers' `encode`. How it treats text around special tokens is unknown."""

    splits_exactly = False
    has_token_rules = False
    strips = True
    strips_left = frozenset[str]()
    strips_right = frozenset[str]()

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def encode_plain(self, texts: Sequence[str], *, at_start: bool) -> list[list[int]]:
        return [self.encode(text, add_special_tokens=False) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

    def without(self, markers: Collection[str]) -> "PythonBackend":
        """This backend, which can't read markers as text. `PromptTokenizer` spells out those it finds."""
        return self

    def disguises(self, text: str) -> bool:
        return False


class RustBackend:
    """A `tokenizers` tokenizer, which cuts text at added tokens and handles each segment by itself."""

    # Where it leaves a special token as text, that is by the model's own rule, such as `single_word`.
    has_token_rules = True

    def __init__(self, wrapper: Any, special: Mapping[str, int]) -> None:
        self._wrapper = wrapper
        tokenizer: Tokenizer = wrapper.backend_tokenizer
        # As transformers does on every call: a tokenizer.json may carry settings left from training.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer

        added = list(tokenizer.get_added_tokens_decoder().values())
        # The tokens that swallow the white space on that side of them.
        self.strips_left = frozenset(token.content for token in added if token.lstrip)
        self.strips_right = frozenset(token.content for token in added if token.rstrip)
        self.splits_exactly = _splits_exactly(added, special)

        self._plain = _PlainTokenizer(tokenizer, ())
        self.strips = self._plain.strips
        self.fastokens = _load_fastokens(
            tokenizer.to_str(), partial(self._plain.encode_plain, at_start=False)
        )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def encode_plain(self, texts: Sequence[str], *, at_start: bool) -> list[list[int]]:
        """Encode texts that start the prompt or follow a special token. Special tokens in them are text."""
        if self.fastokens is None:
            return self._plain.encode_plain(texts, at_start=at_start)
        encoded = []
        for text in texts:
            ids = self.fastokens.encode(text)
            if ids is None:
                (ids,) = self._plain.encode_plain([text], at_start=at_start)
            encoded.append(ids)
        return encoded

    def decode(self, ids: list[int]) -> str:
        """As transformers' `decode`, which keeps the GIL."""
        (text,) = self._tokenizer.decode_batch([ids], skip_special_tokens=False)
        if self._wrapper.clean_up_tokenization_spaces and not isinstance(self._tokenizer.model, BPE):
            return self._wrapper.clean_up_tokenization(text)
        return text

    def without(self, markers: Collection[str]) -> "_PlainTokenizer":
        """A tokenizer that reads these added tokens as text too."""
        return _PlainTokenizer(self._tokenizer, markers)


class _PlainTokenizer:
    """Reads special tokens and `markers` as ordinary text. It shares the original's vocabulary."""

    def __init__(self, original: Tokenizer, markers: Collection[str]) -> None:
        self._tokenizer = copy = Tokenizer(original.model)
        self._normalizer = original.normalizer
        if original.normalizer is not None:
            copy.normalizer = original.normalizer
        if original.pre_tokenizer is not None:
            copy.pre_tokenizer = original.pre_tokenizer
        # In this order they get the ids that they had.
        added = [token for _, token in sorted(original.get_added_tokens_decoder().items())]
        for token in added:
            if token.content in markers:
                token.special = True
        copy.add_tokens([*added, AddedToken(_STAND_IN, normalized=False)])
        copy.encode_special_tokens = True
        self.strips = any(token.lstrip or token.rstrip for token in added)
        # The markers that a text may hold without spelling them. Most normalizers only see to spaces or NFC.
        self._normalized = []
        if self._normalizer is not None and _FOLDED not in self._normalizer.normalize_str(_FOLDED):
            self._normalized = [each.content for each in added if each.normalized and each.content in markers]

    def encode_plain(self, texts: Sequence[str], *, at_start: bool) -> list[list[int]]:
        if at_start:
            return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        # Metaspace gives only the very start a prefix space, so a stand-in for the special token goes first.
        preceded = [_STAND_IN + text for text in texts]
        return [
            each.ids[1:] for each in self._tokenizer.encode_batch_fast(preceded, add_special_tokens=False)
        ]

    def disguises(self, text: str) -> bool:
        """Whether the original's normalizer finds a marker in this text, as NFKC does in `＜think＞`."""
        if not self._normalized:
            return False
        normalize, size = self._normalizer.normalize_str, SLICE // 16
        markers = [normalize(marker) for marker in self._normalized]
        pieces = (normalize(text[start : start + 2 * size]) for start in range(0, len(text), size))
        return any(marker in piece for piece in pieces for marker in markers)


def _splits_exactly(added: Sequence[AddedToken], special: Mapping[str, int]) -> bool:
    """Whether the tokenizer finds a special token wherever it is spelled, and nowhere else."""
    added_by_text = {token.content: token for token in added}
    for text in special:
        token = added_by_text.get(text)
        if token is None or token.normalized or token.single_word or text != text.strip():
            return False

    # Other added tokens are matched in the same pass, so one that overlaps a special token may win.
    special_pattern = re.compile(any_of(special))
    beginnings = beginnings_of(special)
    for token in added:
        if token.content in special or token.normalized:
            continue
        endings = {token.content[start:] for start in range(1, len(token.content))}
        if token.single_word or special_pattern.search(token.content) or endings & beginnings:
            return False
    return True


class _Fastokens:
    """A `fastokens` tokenizer, for text in which special tokens are ordinary characters."""

    def __init__(self, tokenizer: fastokens.Tokenizer, *, composes: bool) -> None:
        self._tokenizer = tokenizer
        self._composes = composes

    def encode(self, text: str) -> list[int] | None:
        """The text's ids, or None to leave it to `tokenizers`."""
        # The two libraries compose characters by different versions of Unicode.
        if self._composes and not unicodedata.is_normalized("NFC", text):
            return None
        try:
            return self._tokenizer.encode(text, split_special_tokens=True).ids
        except ValueError:  # Its regular expressions have limits that a freak text can pass.
            return None


def _load_fastokens(
    serialized: str, reference: Callable[[Sequence[str]], list[list[int]]]
) -> _Fastokens | None:
    """The tokenizer in `fastokens`, if it qualifies and agrees with `reference` on awkward samples."""
    spec = json.loads(serialized)
    if not _qualifies(spec):
        return None
    try:
        tokenizer = fastokens.Tokenizer.from_json_str(json.dumps({**spec, "normalizer": None}))
    except ValueError:  # A pre-tokenizer that it doesn't implement.
        return None
    candidate = _Fastokens(tokenizer, composes="NFC" in _normalizers(spec))
    added = [token["content"] for token in spec["added_tokens"]]
    samples = [*_SAMPLES, "".join(added), " x ".join(added)]
    for text, expected in zip(samples, reference(samples), strict=True):
        ids = candidate.encode(text)
        if ids is not None and ids != expected:
            return None
    return candidate


def _qualifies(spec: JsonObject) -> bool:
    """Whether it is byte-level BPE with no normalizer but NFC, whose added tokens match as spelled."""
    decoder = spec["decoder"] or {}
    if spec["model"]["type"] != "BPE" or decoder.get("type") != "ByteLevel":
        return False
    if _normalizers(spec) - {"NFC"}:
        return False
    ordinary = [token for token in spec["added_tokens"] if not token["special"]]
    return not any(token["lstrip"] or token["rstrip"] or token["single_word"] for token in ordinary)


def _normalizers(spec: JsonObject) -> set[str]:
    normalizer = spec["normalizer"]
    if normalizer is None:
        return set()
    steps = normalizer.get("normalizers", [normalizer])
    return {step["type"] for step in steps}
