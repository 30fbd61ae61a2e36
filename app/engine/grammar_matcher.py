"""Follows one sequence through its grammar, with llguidance. Importing this module doesn't import vLLM."""

import copy
from collections.abc import Collection, Iterable, Sequence
from typing import Self, TypeAlias

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from app.engine.constraints import Grammar
from parsers import Vocabulary

# One bit for each token, in words of 32.
Mask: TypeAlias = NDArray[np.int32]

# These bound the time of one mask and the memory of one matcher. They leave room for a thousand tools, an
# object of a thousand optional keys, and a pattern that counts words. A verbose error quotes the grammar.
LIMITS = LLParserLimits(
    max_items_in_row=4000,
    step_max_items=100_000,
    initial_lexer_fuel=4_000_000,
    step_lexer_fuel=2_000_000,
    max_lexer_states=200_000,
    verbose_errors=False,
)


class MatcherVocabulary:
    """A vocabulary as llguidance sees it.

    A marker must match only by its id in one grammar, and as text in the next. llguidance settles that for
    each token when it builds its tokenizer, which holds the GIL for half a second, so there is only one. In
    it every token is text, and each added token also has an alias, past the end of the vocabulary, that
    matches only by id. A grammar names the aliases of its id-only tokens, and its matcher puts each alias in
    its token's place. Aliases come in whole words of a mask, so that a word is moved at a time.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.words = -(-len(vocabulary.pieces) // 32)
        added = {*vocabulary.special, *vocabulary.added.values()}
        aliased = sorted({token // 32 for token in added})
        self.alias_words = {word: self.words + at for at, word in enumerate(aliased)}
        self.aliases = {token: self.alias_words[token // 32] * 32 + token % 32 for token in added}
        # Stands for whichever stop tokens a request has.
        self.end = (self.words + len(aliased)) * 32
        # Stands for any token that has no text.
        self.nothing = self.end + 1
        self.tokenizer = LLTokenizer(TokenizerWrapper(_Source(self)))

    def id_only_tokens(self, grammar: Grammar) -> frozenset[int]:
        if grammar.special_by_id:
            return self.vocabulary.special.union(grammar.markers)
        return frozenset(grammar.markers)


class _Source:
    """The vocabulary in the form that llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokens: MatcherVocabulary) -> None:
        self.tokens = [piece if _is_text(piece) else b"" for piece in tokens.vocabulary.pieces]
        self.tokens += [b""] * (tokens.nothing + 1 - len(self.tokens))
        self.eos_token_id = tokens.end
        self.special_token_ids = [*tokens.aliases.values(), tokens.end, tokens.nothing]
        for token in self.special_token_ids:
            self.tokens[token] = b"<%d>" % token

    def __call__(self, text: bytes) -> list[int]:
        raise NotImplementedError("Our grammars force no tokens, so llguidance never tokenizes.")


class Matcher:
    """The position of one sequence in its grammar, and the mask of the tokens that may follow.

    Its state is no more than the tokens that it has taken, so `advance` can restore it in a new one. A stop
    token is allowed exactly where the grammar may end.
    """

    def __init__(self, tokens: MatcherVocabulary, grammar: Grammar, stops: Collection[int]) -> None:
        self._tokens = tokens
        self._inner = LLMatcher(tokens.tokenizer, grammar.rules, log_level=0, limits=LIMITS)
        self._id_only = tokens.id_only_tokens(grammar)
        self._stops = frozenset(stops)
        self.has_ended = False

        self._buffer = np.zeros(tokens.end // 32 + 1, np.int32)
        id_only, stopping = mask_of(self._id_only, tokens.words), mask_of(stops, tokens.words)
        # The words of a mask that llguidance's own is not right for, and where their bits come from.
        self._words = np.flatnonzero(id_only | stopping)
        self._alias_words = np.array([tokens.alias_words.get(word, 0) for word in self._words.tolist()], int)
        self._own_bits = ~(id_only | stopping)[self._words]
        self._alias_bits = (id_only & ~stopping)[self._words]
        self._stop_bits = stopping[self._words]
        self._address = self._buffer.ctypes.data

    def copy(self) -> Self:
        """A matcher that goes on from here by itself. The two share a lexer, and so its limit on states."""
        other = copy.copy(self)
        other._inner = self._inner.deep_copy()
        other._buffer = np.zeros_like(self._buffer)
        other._address = other._buffer.ctypes.data
        return other

    @property
    def error(self) -> str:
        """Why the grammar didn't compile, or which limit it has run into. May quote the grammar."""
        return self._inner.get_error()

    @property
    def is_full(self) -> bool:
        """Whether it has failed only because its lexer has no room for more states."""
        return "too many states" in self.error

    def mask(self) -> Mask:
        """The tokens that may come next. The array is overwritten by the next call."""
        buffer = self._buffer
        self._inner.unsafe_compute_mask_ptr(self._address, buffer.nbytes)
        words = buffer[self._words] & self._own_bits | buffer[self._alias_words] & self._alias_bits
        if buffer[-1] & 1:
            words |= self._stop_bits
        buffer[self._words] = words
        return buffer[: self._tokens.words]

    def count_valid(self, tokens: Sequence[int]) -> int:
        """How many of the tokens could be taken, one after the other."""
        if self.has_ended or self._inner.is_error():
            return 0
        inner = self._translated(tokens)
        if self._inner.is_stopped():
            return int(inner[:1] == [self._tokens.end] and self._inner.is_accepting())
        return self._inner.validate_tokens(inner)

    def advance(self, tokens: Sequence[int]) -> bool:
        """Take all of the tokens, up to a stop token, or else none. Returns whether it took them."""
        inner = self._translated(tokens)
        if self.count_valid(tokens) < len(inner):
            return False
        if inner[-1:] == [self._tokens.end]:
            self.has_ended = True
            inner.pop()
        return not inner or self._inner.consume_tokens(inner)

    def rollback(self, count: int) -> None:
        if count and self.has_ended:
            self.has_ended = False
            count -= 1
        if count:
            self._inner.rollback(count)
            # llguidance keeps its last mask across a rollback, and would serve it again for other tokens that
            # lead to the same row and lexer state. A new mask displaces it.
            self.mask()

    def reset(self) -> None:
        self.has_ended = False
        self._inner.reset()
        self.mask()

    def captures_in(self, text: str) -> list[tuple[str, str]]:
        """Match as much of a whole output as fits, and return the name and text of each capture."""
        self._inner.try_consume_tokens([*self._tokens.tokenizer.greedy_tokenize(text), self._tokens.end])
        return [(name, value.decode(errors="replace")) for name, value in self._inner.get_captures()]

    def _translated(self, tokens: Sequence[int]) -> list[int]:
        """llguidance's ids for the tokens, up to the first stop token."""
        pieces = self._tokens.vocabulary.pieces
        inner: list[int] = []
        for token in tokens:
            if token in self._stops:
                return [*inner, self._tokens.end]
            if token in self._id_only:
                inner.append(self._tokens.aliases[token])
            elif 0 <= token < len(pieces) and _is_text(pieces[token]):
                inner.append(token)
            else:
                inner.append(self._tokens.nothing)
        return inner


def mask_of(tokens: Iterable[int], words: int) -> Mask:
    """The mask of this many words that allows just these tokens."""
    bits = np.zeros(words * 32, bool)
    bits[[token for token in tokens if token < len(bits)]] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def _is_text(piece: bytes) -> bool:
    """Whether llguidance can read a token as text. To it, the byte 0xFF begins a special token."""
    return bool(piece) and 0xFF not in piece
