"""`fastokens`, for the tokenizers and texts on which it gives the ids that `tokenizers` gives."""

import json
import unicodedata
from collections.abc import Callable, Sequence

import fastokens

_SAMPLES = (
    "We'll see: IT'S 1234567.89, isn't it?!\r\n\r\n\tdef f(x):\n        return {'a': [x]}  \n \n",
    " naïve Ελλάδα Москва 港の潮 항구 مرفأ बंदरगाह ท่าเรือ 🙂‍↔️ ½ ٣٤ ſK\x00\x1c\x85\xa0\u2028\u3000x",
    "".join(map(chr, range(0x250))),
    "a" * 300 + " " * 70 + "=" * 90 + "\n" * 40 + "camelCaseHTTPServer/path//to",
)


class Accelerated:
    """Encodes text in which special tokens are ordinary characters."""

    def __init__(self, tokenizer: fastokens.Tokenizer, composes: bool) -> None:
        self._tokenizer = tokenizer
        self._composes = composes

    def encode(self, text: str) -> list[int] | None:
        """None leaves the text to `tokenizers`."""
        # The two libraries compose characters by different versions of Unicode.
        if self._composes and not unicodedata.is_normalized("NFC", text):
            return None
        try:
            return self._tokenizer.encode(text, split_special_tokens=True).ids
        except ValueError:  # Its regular expressions have limits that a freak text can pass.
            return None


def accelerate(serialized: str, reference: Callable[[Sequence[str]], list[list[int]]]) -> Accelerated | None:
    """Only byte-level BPE qualifies, and only if it agrees with `reference` on some awkward samples."""
    spec = json.loads(serialized)
    normalizer = spec["normalizer"] or {"normalizers": []}
    normalizers = {step["type"] for step in normalizer.get("normalizers", [normalizer])}
    ordinary = [token for token in spec["added_tokens"] if not token["special"]]
    if (
        spec["model"]["type"] != "BPE"
        or (spec["decoder"] or {}).get("type") != "ByteLevel"
        or normalizers - {"NFC"}
        or any(token["lstrip"] or token["rstrip"] or token["single_word"] for token in ordinary)
    ):
        return None
    try:
        tokenizer = fastokens.Tokenizer.from_json_str(json.dumps({**spec, "normalizer": None}))
    except ValueError:  # A pre-tokenizer that it doesn't implement.
        return None
    accelerated = Accelerated(tokenizer, composes=bool(normalizers))
    added = [token["content"] for token in spec["added_tokens"]]
    samples = [*_SAMPLES, "".join(added), " x ".join(added)]
    agrees = all(
        accelerated.encode(text) in (ids, None) for text, ids in zip(samples, reference(samples), strict=True)
    )
    return accelerated if agrees else None
