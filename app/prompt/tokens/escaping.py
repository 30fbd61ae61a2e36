"""Keep special tokens that a client typed, and markers in a tool's result, from becoming control tokens.

A template gives one string, in which its own `<|im_end|>` looks like one from a fetched web page. If the
tokenizer took both for the control token, the page could end its turn and forge the next. So the client's
tokens are made to look different before the template runs: the first character of each, its opener, is
swapped for an escape. The prompt is then split at the special tokens that remain, which are the template's
own. Each segment between them is unescaped, and tokenized with special tokens turned off.

An escape is a long number, followed by its kind and a code for the character that it hides. It is all digits
so that it comes through `tojson`, `repr` and changes of case, and it is random so that no client can type it.

A template can also put a token together from harmless texts, in two ways:
- It joins two texts, `<|im_` and `end|>`. A text that ends in the beginning of a token therefore gets a gap
  after it, which is an escape that hides nothing.
- It erases a word: without `/think`, `<|im_/thinkend|>` is a token. In such a text, the beginning of a token
  is escaped too where an erased word follows it.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from functools import lru_cache
from itertools import groupby
from os.path import commonprefix
from typing import Any

from msgspec.json import encode as encode_json

from app.prompt.prompt_limits import count_step, current_limiter
from app.work import checkpoint

# The characters that one call may search: 5 ms at worst.
SLICE = 2**17
_NOTHING = "(?!)"
ESCAPE_PREFIX = "".join(secrets.choice("123456789") for _ in range(18))


class EscapeKind(StrEnum):
    """What an escape hides its character from. Each kind also does what those before it do."""

    TEMPLATE = "0"
    SPECIAL_TOKENS = "1"
    MARKERS = "2"


# Printable ASCII has a code of two digits. Any other character has `_WIDE` and then its code point.
_NO_CHARACTER, _WIDE = "98", "99"
_CODE = f"{_WIDE}[0-9]{{7}}|[0-9]{{2}}"
MAX_ESCAPE_LENGTH = len(ESCAPE_PREFIX) + 10
_ESCAPE = re.compile(f"{ESCAPE_PREFIX}([012])({_CODE})")
# How many erased words may lie one inside another, each coming to light when the one in it has gone.
_MAX_NESTING = 16


class Escaper:
    """Escapes some tokens wherever a client's text spells them.

    `erased` are the strings that the template takes out of messages. `disguises` tells whether the tokenizer
    would make one of `tokens` out of a text that doesn't spell it.
    """

    def __init__(
        self,
        tokens: Collection[str],
        erased: Sequence[str] = (),
        kind: EscapeKind = EscapeKind.SPECIAL_TOKENS,
        disguises: Callable[[str], bool] | None = None,
    ) -> None:
        self._erased = erased
        self._kind = kind
        self._disguises = disguises
        self._token = re.compile(_openers_of(tokens))
        self._openers = tuple({token[0] for token in tokens})
        self._encoded_openers = [encode_json(opener)[1:-1] for opener in self._openers]
        self._opener = re.compile(any_of(self._openers))
        self._beginnings = beginnings_of(tokens)
        self._longest = max(map(len, tokens), default=0)
        self._reach = self._longest + (_MAX_NESTING + 1) * max(map(len, erased), default=0)
        nest = f"(?:{any_of(beginnings_of(erased))}){{0,{_MAX_NESTING}}}{any_of(erased)}"
        self._before_erased = re.compile(_openers_of(self._beginnings if erased else (), nest))
        # For the texts of a tool's result.
        self.for_results = self

    def text(self, text: str) -> str:
        """The text, escaped."""
        if self._disguises and self._disguises(text):
            return self._gap_after(self._escape_tokens(text))
        # Fast path: a text without an opener has nothing to escape. Not searching it saves 0.30 ms (5%) of
        # an agent's request.
        for opener in self._openers:
            if opener in text:
                return self._escape_tokens(text)
        return text

    def json(self, value: Any) -> Any:
        """The JSON data with every string and key escaped. `value` is unchanged."""
        # Fast path: most data has no opener at all. Not walking it saves 0.5 ms (16%) of a prompt with
        # 20 tools and 50 steps.
        try:
            encoded = encode_json(value)
        except TypeError:
            return self._escape_strings(value)
        for opener in self._encoded_openers:
            if opener in encoded:
                return self._escape_strings(value)
        return self._escape_strings(value) if self._disguises else value

    def unescape_for_parser(self, text: str) -> str:
        """Unescape a tail. The parser goes by spelling, so a typed token's opener becomes U+FFFD."""

        def restore(escape: re.Match[str]) -> str:
            character = _character_of(escape[2])
            following = text[escape.end() : escape.end() + self._longest]
            if character and self._token.match(character + following):
                return "\ufffd"
            return character

        return _rewritten(text, _ESCAPE, MAX_ESCAPE_LENGTH, restore)

    def _escape_strings(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list | tuple):
            count_step()
            return [self._escape_strings(item) for item in value]
        if isinstance(value, dict | Mapping):
            count_step()
            return {self._escape_strings(key): self._escape_strings(item) for key, item in value.items()}
        return value

    def _escape_tokens(self, text: str) -> str:
        text = _rewritten(text, self._token, self._longest, self._escaped_opener)
        if self._forms_token_once_erased(text):
            text = _rewritten(text, self._before_erased, self._reach, self._escaped_opener)
        return self._gap_after(text) if self._ends_in_beginning(text) else text

    def _escaped_opener(self, opener: re.Match[str]) -> str:
        escape = _escape_for(self._kind, opener[0])
        if limiter := current_limiter():
            limiter.add_escapes(len(escape) - 1)
        return escape

    def _gap_after(self, text: str) -> str:
        """Add a gap to the text. It goes before any white space at the end, which the template may trim."""
        end = len(text.rstrip())
        return text[:end] + _escape_for(self._kind, "") + text[end:]

    def _ends_in_beginning(self, text: str) -> bool:
        end = len(text.rstrip())
        for opener in self._opener.finditer(text, max(0, end - self._longest), end):
            if text[opener.start() : end] in self._beginnings:
                return True
        return False

    def _forms_token_once_erased(self, text: str) -> bool:
        rest = text
        for erased in self._erased:
            rest = rest.replace(erased, "")
        if len(rest) == len(text):
            return False
        # One that is still there was nested in another, and what remains depends on the template's order.
        nested = any(erased in rest for erased in self._erased)
        return nested or _has(self._token, rest, self._longest) or self._ends_in_beginning(rest)


class Spacer(Escaper):
    """Breaks up some strings for good, with a zero-width space, wherever a client's text spells them.

    That is for a placeholder of ordinary tokens, where the renderer tokenizes and would never unescape.
    """

    def _escaped_opener(self, opener: re.Match[str]) -> str:
        return f"{opener[0]}\u200b"

    def _gap_after(self, text: str) -> str:
        return f"{text}\u200b"


def unescape(text: str, *, keep: EscapeKind | None = None) -> str:
    """Restore what each escape hides, but for those of the kind `keep`.

    There are few different escapes, and replacing each throughout is quick and makes only one copy.
    """
    start = 0
    while (start := text.find(ESCAPE_PREFIX, start)) >= 0:
        escape = _ESCAPE.match(text, start)
        if escape and escape[1] != keep:
            text = text.replace(escape[0], _character_of(escape[2]))
        else:
            start += len(ESCAPE_PREFIX)
    return text


def with_zero_width_spaces(text: str) -> str:
    """Put a zero-width space after each escape, so that what it hides spells no token even once unescaped."""
    return _rewritten(
        text,
        _ESCAPE,
        MAX_ESCAPE_LENGTH,
        lambda escape: escape[0] if escape[1] == EscapeKind.TEMPLATE else f"{escape[0]}\u200b",
    )


def escape_markers(text: str, markers: Iterable[str]) -> str:
    """Escape these markers, so that a template doesn't find them."""
    for marker in markers:
        if count := text.count(marker):
            escape = _escape_for(EscapeKind.TEMPLATE, marker[0])
            if limiter := current_limiter():
                limiter.add_escapes(count * (len(escape) - 1))
            text = text.replace(marker, escape + marker[1:])
    return text


def any_of(words: Iterable[str]) -> str:
    """A regular expression for the longest of `words` that matches.

    Python tries the branches of `a|b|c` one by one, and a tokenizer may have a thousand special tokens. So
    words share their common beginnings, as in a trie: `<a>`, `<ab>` and `<c>` give `<(?:a(?:>|b>)|c>)`.

    Fast path: with 1,000 special tokens this saves 1.05 ms (16%) of an agent's request.
    """
    ordered = sorted(set(words))
    if not ordered:
        return _NOTHING
    stem = commonprefix(ordered)  # noqa: RUF071
    rests = [word.removeprefix(stem) for word in ordered if word != stem]
    if not rests:
        return re.escape(stem)
    branches = "|".join(any_of(group) for _, group in groupby(rests, key=lambda rest: rest[0]))
    pattern = f"{re.escape(stem)}(?:{branches})"
    if stem in ordered:
        return pattern + "?"
    return pattern


def matches(pattern: re.Pattern[str], text: str, reach: int) -> Iterator[re.Match[str]]:
    """As `pattern.finditer`, for a pattern that reads at most `reach` characters from where it matches.

    A search keeps the interpreter's lock, so a long text is searched in slices.
    """
    start = 0
    while start < len(text):
        checkpoint()
        end = start + SLICE
        found = pattern.finditer(text, start, end + reach)
        start = end
        for match in found:
            if match.start() >= end:
                break
            start = max(end, match.end())
            yield match


@lru_cache(maxsize=1024)
def _escape_for(kind: EscapeKind, character: str) -> str:
    if not character:
        return ESCAPE_PREFIX + kind + _NO_CHARACTER
    if " " <= character <= "~":
        return f"{ESCAPE_PREFIX}{kind}{ord(character) - 32:02}"
    return f"{ESCAPE_PREFIX}{kind}{_WIDE}{ord(character):07}"


@lru_cache(maxsize=1024)
def _character_of(code: str) -> str:
    if code == _NO_CHARACTER:
        return ""
    return chr(int(code[2:]) if code[2:] else int(code) + 32)


def _has(pattern: re.Pattern[str], text: str, reach: int) -> bool:
    return bool(pattern.search(text) if len(text) <= SLICE else any(matches(pattern, text, reach)))


def _rewritten(text: str, pattern: re.Pattern[str], reach: int, write: Callable[[re.Match[str]], str]) -> str:
    """As `pattern.sub`, in slices, and without an object for every match of a long text at once."""
    if len(text) <= SLICE:
        return pattern.sub(write, text)
    joined: list[str] = []
    pieces: list[str] = []
    end = 0
    for match in matches(pattern, text, reach):
        pieces += text[end : match.start()], write(match)
        end = match.end()
        if len(pieces) > 4096:
            joined.append("".join(pieces))
            pieces.clear()
    return "".join([*joined, *pieces, text[end:]])


def beginnings_of(words: Iterable[str]) -> set[str]:
    """Every prefix of these words that is shorter than its word."""
    return {word[:size] for word in words for size in range(1, len(word))}


def _openers_of(words: Collection[str], then: str = "") -> str:
    """A regular expression for just the first character of any of `words`, so that matches may overlap."""
    rests = {
        opener: [word[1:] for word in words if word[0] == opener] for opener in {word[0] for word in words}
    }
    return "|".join(f"{re.escape(opener)}(?={any_of(rests[opener])}{then})" for opener in rests) or any_of([])
