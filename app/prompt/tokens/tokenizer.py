"""Prompt text to token ids, with a cache.

An agent sends its whole history again with each request, so nearly all of a prompt has been tokenized before.
Ids can't be cached for arbitrary pieces of text, since a token may span the cut. But a tokenizer itself first
cuts its input at the special tokens, and then handles each segment between them alone. So the prompt is cut
at the same places, and the ids of each segment, which is usually one message, are cached by its text.

Three things could make the result differ from the tokenizer's own:
- Some tokenizers give the very first segment a leading space. That segment is cached apart.
- Some special tokens swallow the white space beside them. It is stripped here likewise.
- Some tokenizers don't cut wherever a special token is spelled (see `tokenizer_backends.py`). They get the
  whole text, uncached, unless it holds an escaped token, which only segments can keep as text.

A segment in which a tool's result has an escaped marker is cut again, at the markers that are left. Its
pieces go to a tokenizer that reads markers as text. Long texts are searched in slices and tokenized in
windows, so that no call takes much memory or time, and the work can stop at any limit.

Fast path: the cache saves 0.85 ms (13%) of an agent's request, and far more for a tokenizer that `fastokens`
can't run.
"""

import math
import re
import sys
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain, groupby, zip_longest
from typing import Any

from app.cache import SharedCache
from app.prompt.prompt_limits import DEFAULT_LIMITS, PromptLimits, PromptTooLong, TooMuchWork
from app.prompt.tokens.escaping import ESCAPE_PREFIX, SLICE, EscapeKind, any_of, matches, unescape
from app.prompt.tokens.tokenizer_backends import backend_for
from app.prompt.tokens.windows import WINDOW, encode_in_windows
from app.work import checkpoint
from parsers import Vocabulary

# The bytes of an `array("i")`.
PackedIds = bytes

# What an entry takes beyond its text and its ids: its tuples, and its places in the cache's tables.
_ENTRY_OVERHEAD_BYTES = 400
# Unicode's White_Space, which is what `tokenizers` strips. Python's `strip` takes U+001C to U+001F as well.
_WHITE_SPACE = (
    "\t\n\v\f\r \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000"
)
_MARKER_ESCAPE = ESCAPE_PREFIX + EscapeKind.MARKERS


class _Splitter:
    """Cuts a text at some added tokens, as the tokenizer would."""

    def __init__(self, tokens: Mapping[str, int], backend: Any) -> None:
        self.packed = {text: _packed([token_id]) for text, token_id in tokens.items()}
        self._pattern = re.compile(f"({any_of(tokens)})")
        self._longest = max(map(len, tokens), default=0)
        self._strips_left, self._strips_right = backend.strips_left, backend.strips_right

    def split(self, text: str) -> Iterator[tuple[list[str], list[str]]]:
        """Segments, perhaps empty, and the token after each. The very last segment has none.

        They come in runs of about `SLICE` characters. A segment that is longer ends its run.
        """
        before = ""
        for pieces in self._runs(text):
            segments, tokens = pieces[::2], pieces[1::2]
            if self._strips_left or self._strips_right:
                for position, (left, right) in enumerate(zip([before, *tokens], [*tokens, ""], strict=True)):
                    if left in self._strips_right and position < len(segments):
                        segments[position] = segments[position].lstrip(_WHITE_SPACE)
                    if right in self._strips_left:
                        segments[position] = segments[position].rstrip(_WHITE_SPACE)
                before = pieces[-1]
            yield segments, tokens

    def find(self, text: str) -> Iterator[re.Match[str]]:
        return matches(self._pattern, text, self._longest)

    def _runs(self, text: str) -> Iterator[list[str]]:
        # Where the open segment starts, and how far the search has come.
        start = searched = 0
        while len(text) - searched > SLICE:
            checkpoint()
            piece = text[searched : searched + SLICE + self._longest]
            *pieces, rest = self._pattern.split(piece)
            end = len(piece) - len(rest)
            # One that begins past the slice may be only a part of a longer token.
            while pieces and end - len(pieces[-1]) >= SLICE:
                end -= len(pieces.pop()) + len(pieces.pop())
            if pieces:
                pieces[0] = text[start : searched + len(pieces[0])]
                start = searched + end
                yield pieces
            searched = max(start, searched + SLICE)
        pieces = self._pattern.split(text[searched:])
        pieces[0] = text[start : searched + len(pieces[0])]
        yield pieces


class _TextEncoder:
    """Encodes text so that it holds none of the `forbidden` tokens, which are given with their spellings."""

    def __init__(self, backend: Any, forbidden: Mapping[int, str]) -> None:
        self.backend = backend
        self.forbidden = forbidden
        self._letter_ids: dict[int, list[int]] = {}

    def encode_short(self, texts: Sequence[str], *, at_start: bool) -> Iterator[PackedIds]:
        """The ids of each text. No call to the backend gets much more than a window's worth."""
        start = size = 0
        for end, text in enumerate(texts, start=1):
            size += len(text) + 16
            if size > WINDOW or end == len(texts):
                checkpoint()
                yield from map(self._allowed, self.backend.encode_plain(texts[start:end], at_start=at_start))
                start, size = end, 0

    def encode_long(self, text: str, *, at_start: bool) -> Iterator[PackedIds]:
        """One text's ids, piece by piece."""

        def encode(window: str, is_first: bool) -> list[int]:
            return self.backend.encode_plain([window], at_start=at_start and is_first)[0]

        return map(self._allowed, encode_in_windows(text, encode, strips=self.backend.strips))

    def _allowed(self, ids: list[int]) -> PackedIds:
        """The ids with each forbidden token spelled letter by letter.

        Some tokenizers find an added token even in plain text.
        """
        if self.forbidden.keys().isdisjoint(ids):
            return _packed(ids)
        plain = []
        for token_id in ids:
            if token_id in self.forbidden:
                plain += self._spell(token_id)
            else:
                plain.append(token_id)
        return _packed(plain)

    def _spell(self, token_id: int) -> list[int]:
        if token_id not in self._letter_ids:
            letters = self.backend.encode_plain(list(self.forbidden[token_id]), at_start=False)
            self._letter_ids[token_id] = [letter_id for letter in letters for letter_id in letter]
        return self._letter_ids[token_id]


class MarkerTokenizer:
    """Encodes a segment in which a tool's result has escaped markers. `tokens` are all the markers."""

    def __init__(self, tokens: Mapping[str, int], plain: _TextEncoder) -> None:
        self._splitter = _Splitter(tokens, plain.backend)
        spellings = {token_id: text for text, token_id in tokens.items()}
        self.as_text = _TextEncoder(plain.backend.without(tokens), {**plain.forbidden, **spellings})
        self.disguises: Callable[[str], bool] = self.as_text.backend.disguises

    def encode(self, segment: str, *, at_start: bool) -> Iterator[PackedIds]:
        """The ids, piece by piece. Only the markers that are not escaped become their tokens."""
        for texts, tokens in self._splitter.split(unescape(segment, keep=EscapeKind.MARKERS)):
            for position, text in enumerate(texts):
                checkpoint()
                if text:
                    yield from self.as_text.encode_long(unescape(text), at_start=at_start)
                if position < len(tokens):
                    yield self._splitter.packed[tokens[position]]
                at_start = False


class PromptTokenizer:
    """Tokenizes prompts through the cache. `special` has the id of each special token, by its spelling."""

    def __init__(self, tokenizer: Any, special: Mapping[str, int]) -> None:
        self.backend = backend_for(tokenizer, special)
        self.special = special
        self._splitter = _Splitter(special, self.backend)
        self._plain = _TextEncoder(self.backend, _control_spellings(tokenizer, special))
        self._markers: dict[frozenset[str], MarkerTokenizer] = {}
        self._cache = SharedCache[PackedIds](max_share=1 / 40)

    def markers(self, tokens: Mapping[str, int]) -> MarkerTokenizer:
        """What `encode` needs for a text in which these are escaped."""
        key = frozenset(tokens)
        if key not in self._markers:
            self._markers[key] = MarkerTokenizer(tokens, self._plain)
        return self._markers[key]

    def encode(
        self,
        text: str,
        max_new: float = math.inf,
        scope: str = "",
        *,
        limits: PromptLimits = DEFAULT_LIMITS,
        markers: MarkerTokenizer | None = None,
    ) -> "array[int]":
        """Special tokens in `text` become their ids, and escaped ones become ordinary text.

        Raises `TooMuchWork` instead of tokenizing more than `max_new` characters that aren't cached.
        Each `scope` has its own entries in the cache.
        """
        if not self.backend.splits_exactly and not (markers and _MARKER_ESCAPE in text):
            if len(text) > max_new:
                raise TooMuchWork
            if (tokens := self._encode_whole(text, limits)) is not None:
                return tokens
        return _collected(self._encode_segments(text, max_new, scope, markers, at_start=True), limits)

    def encode_continuation(self, text: str, scope: str = "") -> "array[int]":
        """As `encode`, for text that follows other tokens."""
        return _collected(self._encode_segments(text, math.inf, scope, None, at_start=False), DEFAULT_LIMITS)

    def encode_text(
        self, text: str, markers: MarkerTokenizer, *, at_start: bool, limits: PromptLimits = DEFAULT_LIMITS
    ) -> "array[int]":
        """Tokenize a text in which special tokens and `markers` are ordinary characters, uncached."""
        return _collected(markers.as_text.encode_long(text, at_start=at_start) if text else (), limits)

    def encode_raw(
        self, text: str, *, add_special_tokens: bool, limits: PromptLimits = DEFAULT_LIMITS
    ) -> "array[int]":
        """Tokenize a text as the tokenizer itself would, uncached."""
        if len(text) <= WINDOW:
            return array("i", self.backend.encode(text, add_special_tokens=add_special_tokens))
        before, after = self._around if add_special_tokens else ([], [])
        return _collected(map(_packed, chain([before], self._raw_windows(text), [after])), limits)

    def without_escapes(
        self, ids: list[int], vocabulary: Vocabulary, markers: MarkerTokenizer | None
    ) -> "array[int]":
        """The ids of a renderer that has tokenized escapes, with each run that holds one encoded anew."""
        tokens, added = array("i"), set(vocabulary.added.values())
        for is_added, group in groupby(ids, added.__contains__):
            run = list(group)
            text = (
                "" if is_added else b"".join([vocabulary.pieces[at] for at in run]).decode(errors="replace")
            )
            if ESCAPE_PREFIX not in text:
                tokens.extend(run)
                continue
            for piece in self._encode_anew(text, markers, at_start=False):
                tokens.frombytes(piece)
        return tokens

    @property
    def start_tokens(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text, such as BOS."""
        return self._around[0]

    @cached_property
    def _around(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and those after it."""
        whole, plain = (self.backend.encode("a", add_special_tokens=added) for added in (True, False))
        start = next(at for at in range(len(whole) + 1) if whole[at : at + len(plain)] == plain)
        return whole[:start], whole[start + len(plain) :]

    def _raw_windows(self, text: str) -> Iterator[list[int]]:
        def encode(window: str, is_first: bool) -> list[int]:
            return self.backend.encode(window, add_special_tokens=False)

        return encode_in_windows(text, encode, strips=self.backend.strips)

    def _encode_whole(self, text: str, limits: PromptLimits) -> "array[int] | None":
        """The ids of the whole text, without cutting it into segments.

        None if an escape hides a special token, if the normalizer makes one out of look-alike characters, or
        if the tokenizer fails to read one.
        """
        is_control = self._plain.forbidden.__contains__

        def count_spelled(text: str) -> int:
            return sum(is_control(self.special[token[0]]) for token in self._splitter.find(text))

        spelled = count_spelled(text)
        if ESCAPE_PREFIX in text and count_spelled(text := unescape(text)) != spelled:
            return None

        def counted(ids: list[int]) -> PackedIds:
            nonlocal spelled
            spelled -= sum(map(is_control, ids))
            return _packed(ids)

        tokens = _collected(map(counted, self._raw_windows(text)), limits)
        return tokens if spelled == 0 or (spelled > 0 and self.backend.has_token_rules) else None

    def _encode_segments(
        self, text: str, max_new: float, scope: str, markers: MarkerTokenizer | None, *, at_start: bool
    ) -> Iterator[PackedIds]:
        """The text's ids, piece by piece, from the cache where it has the segment."""
        for segments, tokens in self._splitter.split(text):
            first = segments[0] if at_start else ""
            if at_start:
                segments[0] = ""
            found, new = self._look_up(segments, scope, markers)
            first_ids = self._cache.get((scope, markers, True, first)) if first else b""
            max_new -= sum(map(len, new)) + (len(first) if first_ids is None else 0)
            if max_new < 0:
                raise TooMuchWork
            if first_ids is None:
                yield from self._encode_alone(first, scope, markers, at_start=True)
            short = [each for each in new if len(each) <= WINDOW and _MARKER_ESCAPE not in each]
            encoded = self._plain.encode_short([unescape(each) for each in short], at_start=False)
            for segment, ids in zip(short, encoded, strict=True):
                found[segment] = ids
                self._keep((scope, markers, False, segment), segment, ids)
            packed = [first_ids or b""]
            for segment, token in zip_longest(segments, tokens):
                if segment in found:
                    packed.append(found[segment])
                else:
                    yield b"".join(packed)
                    packed = []
                    yield from self._encode_alone(segment, scope, markers, at_start=False)
                if token:
                    packed.append(self._splitter.packed[token])
            yield b"".join(packed)
            at_start = False

    def _look_up(
        self, segments: Sequence[str], scope: str, markers: MarkerTokenizer | None
    ) -> tuple[dict[str, PackedIds], list[str]]:
        """The ids of the segments that are cached, and the other segments."""
        found, new = {"": b""}, []
        texts = set(segments) - {""}
        for text, cached in zip(
            texts, self._cache.get_all([(scope, markers, False, each) for each in texts]), strict=True
        ):
            if cached is None:
                new.append(text)
            else:
                found[text] = cached
        return found, new

    def _encode_alone(
        self, segment: str, scope: str, markers: MarkerTokenizer | None, *, at_start: bool
    ) -> Iterator[PackedIds]:
        """The ids of one segment, which may be long or have escaped markers."""
        key = (scope, markers, at_start, segment)
        if (cached := self._cache.get(key)) is not None:
            yield cached
            return
        kept = bytearray()
        for piece in self._encode_anew(segment, markers, at_start=at_start):
            if len(kept) <= self._cache.max_entry_bytes:  # The cache refuses what is longer.
                kept += piece
            yield piece
        self._keep(key, segment, bytes(kept))

    def _encode_anew(
        self, segment: str, markers: MarkerTokenizer | None, *, at_start: bool
    ) -> Iterator[PackedIds]:
        if markers and _MARKER_ESCAPE in segment:
            return markers.encode(segment, at_start=at_start)
        return self._plain.encode_long(unescape(segment), at_start=at_start)

    def _keep(self, key: Hashable, segment: str, ids: PackedIds) -> None:
        self._cache.put(key, ids, sys.getsizeof(segment) + sys.getsizeof(ids) + _ENTRY_OVERHEAD_BYTES)


def _collected(pieces: Iterable[PackedIds], limits: PromptLimits) -> "array[int]":
    """Join the pieces. Past `limits.max_tokens`, raise or keep at least that many from one end."""
    tokens = array("i")
    for piece in pieces:
        if len(tokens) > limits.max_tokens:
            if limits.cut == "right":
                continue
            if limits.cut == "left":
                del tokens[: len(tokens) - limits.max_tokens]
        tokens.frombytes(piece)
        if len(tokens) > limits.max_tokens and not limits.cut:
            raise PromptTooLong(f"more than {limits.max_tokens} tokens", limits.max_tokens + 1)
    return tokens


def _packed(ids: list[int]) -> PackedIds:
    return array("i", ids).tobytes()


def _control_spellings(tokenizer: Any, special: Mapping[str, int]) -> dict[int, str]:
    """The special tokens that ordinary text must never become.

    That leaves out the unknown token, which stands for a character that the vocabulary lacks, unless it is
    the end-of-sequence token too.
    """
    unknown_id = getattr(tokenizer, "unk_token_id", None)
    if unknown_id == getattr(tokenizer, "eos_token_id", None):
        unknown_id = None
    return {token_id: text for text, token_id in special.items() if token_id != unknown_id}


@lru_cache(maxsize=2)
def tokenizer_for(tokenizer: Any, vocabulary: Vocabulary) -> PromptTokenizer:
    """The `PromptTokenizer` that a model's builders share. A large vocabulary's takes seconds to make."""
    special = {
        text: token_id
        for text, token_id in vocabulary.added.items()
        if text and token_id in vocabulary.special
    }
    return PromptTokenizer(tokenizer, special)
