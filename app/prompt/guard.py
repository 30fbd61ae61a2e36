"""Keep special tokens that a client typed from becoming control tokens.

The first character of each one is swapped for a mask before the template runs, and put back when the
text between the template's own tokens is tokenized. A mask is all digits, so that it comes through
`tojson`, `repr` and changes of case, and is random, so that no client can type it.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import Any

MASK = str(10**23 + secrets.randbelow(9 * 10**23))
# A mask is followed by the code point that it hides, or by nines when it only keeps two texts apart.
_MASKED = re.compile(MASK + r"(?:9{7}|([0-9]{7}))")
_GAP = MASK + "9" * 7
_SURROGATE = re.compile("[\ud800-\udfff]")


def any_of(words: Iterable[str]) -> str:
    """A regular expression for the longest of `words`, as a trie: its cost doesn't grow with their number."""
    ordered = sorted(set(words))
    if not ordered:
        return "(?!)"
    stem = commonprefix(ordered)  # noqa: RUF071
    rests = [word[len(stem) :] for word in ordered if word != stem]
    if not rests:
        return re.escape(stem)
    branches = "|".join(any_of(group) for _, group in groupby(rests, key=lambda rest: rest[0]))
    return f"{re.escape(stem)}(?:{branches}){'?' if len(rests) < len(ordered) else ''}"


def well_formed(text: str) -> str:
    """Half a surrogate pair becomes U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def unmask(text: str) -> str:
    return _MASKED.sub(_hidden, text) if MASK in text else text


def _hidden(match: re.Match[str]) -> str:
    return chr(int(match[1])) if match[1] else ""


def _mask(character: str) -> str:
    return f"{MASK}{ord(character):07d}"


class Guard:
    def __init__(self, special_tokens: Collection[str], erased: Sequence[str] = ()) -> None:
        self._erased = erased
        self._token = re.compile(any_of(special_tokens))
        self._openers = tuple({token[0] for token in special_tokens})
        self._opener = re.compile(any_of(self._openers))
        self._beginnings = {token[:size] for token in special_tokens for size in range(1, len(token))}
        self._longest = max(map(len, special_tokens), default=0)

    def clean(self, value: Any) -> Any:
        """A copy of JSON data in which every string is well formed and masked."""
        if isinstance(value, str):
            return self.clean_text(value)
        if isinstance(value, list | tuple):
            return [self.clean(item) for item in value]
        if isinstance(value, dict | Mapping):
            return {self.clean(key): self.clean(item) for key, item in value.items()}
        return value

    def clean_text(self, text: str) -> str:
        if not text.isascii():
            text = well_formed(text)
        for opener in self._openers:
            if opener in text:
                return self._mask_tokens(text)
        return text

    def defuse(self, text: str) -> str:
        """Unmask for a reader that goes by spelling: a typed special token must not look like a real one."""

        def restore(match: re.Match[str]) -> str:
            character = _hidden(match)
            spelled = character + text[match.end() : match.end() + self._longest]
            return "\ufffd" if character and self._token.match(spelled) else character

        return _MASKED.sub(restore, text)

    def _mask_tokens(self, text: str) -> str:
        text = self._token.sub(lambda match: _mask(match[0][0]) + self._mask_openers(match[0][1:]), text)
        if self._erased and self._forms_token_once_erased(text):
            return self._mask_openers(text)
        return self._mask_ending(text)

    def _mask_openers(self, text: str) -> str:
        return self._opener.sub(lambda match: _mask(match[0]), text)

    def _mask_ending(self, text: str) -> str:
        """Text that ends in the beginning of a token could be completed by the next part or message."""
        end = len(text.rstrip())
        for match in self._opener.finditer(text, max(0, end - self._longest), end):
            if text[match.start() : end] in self._beginnings:
                return text[:end] + _GAP + text[end:]
        return text

    def _forms_token_once_erased(self, text: str) -> bool:
        rest = text
        for erased in self._erased:
            rest = rest.replace(erased, "")
        if len(rest) == len(text):
            return False
        # One that is still there was nested in another, and what remains depends on the template's order.
        nested = any(erased in rest for erased in self._erased)
        return nested or bool(self._token.search(rest)) or self._mask_ending(rest) != rest
