"""A family's markers as the parser will look for them: by id where they are tokens, otherwise as text."""

import re
from collections.abc import Iterable

from app.engine.grammar import SEAL
from app.generation.constraints.characters import Alphabet
from app.generation.constraints.rules import Rules, Symbol, literal
from parsers import Family, Vocabulary
from parsers.engine.program import program_for


class Markup:
    def __init__(self, rules: Rules, family: Family, vocabulary: Vocabulary) -> None:
        self.rules = rules
        # With no special token skipped, the parser's scanner masks exactly the markers.
        self.tokens = tuple(sorted(program_for(family, vocabulary, False, False).scanner.masks))
        self._ids = {vocabulary.pieces[token].decode(): token for token in self.tokens}
        longest_first = map(re.escape, sorted(self._ids, key=len, reverse=True))
        self._split = re.compile(f"({'|'.join(longest_first) or '(?!)'})").split

    def _parts(self, text: str) -> list[str | int]:
        return [self._ids.get(part, part) for part in self._split(text) if part]

    def spell(self, text: str) -> list[Symbol]:
        return [f"Token({part})" if isinstance(part, int) else literal(part) for part in self._parts(text)]

    def tokens_in(self, text: str) -> list[int]:
        return [part for part in self._parts(text) if isinstance(part, int)]

    def plain(self, markers: Iterable[str]) -> list[str]:
        """Those that ordinary text could spell. The others hold a token, and that is sealed."""
        return sorted({text for text in markers if text.strip() and not self.tokens_in(text)})

    def text_without(self, markers: Iterable[str]) -> Symbol:
        return self.rules.text_without([SEAL[:1].decode(), *self.plain(markers)])

    def alphabet_without(self, markers: Iterable[str]) -> Alphabet:
        """A pattern can't keep a marker out, so it does without the marker's first character."""
        return Alphabet(avoided="".join(text.strip()[0] for text in self.plain(markers)))
