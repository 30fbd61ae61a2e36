"""From token ids to the text that the lexer reads.

A token that is a marker, or part of one, reaches the lexer with a surrogate for its first character.
Decoded text never holds one, so the same characters in ordinary tokens match nothing.
"""

import re
from collections.abc import Iterable, Iterator

from parsers.vocabulary import Vocabulary

HIDDEN = "\udffe"
_VISIBLE = re.compile(f"[^{HIDDEN}]+")


class Scanner:
    def __init__(self, vocabulary: Vocabulary, marker_texts: Iterable[str], skip_special: bool) -> None:
        self._pieces = vocabulary.pieces
        joined = "\0".join(set(marker_texts))
        # Tokenizers also add words and whitespace, which are no more markers for that.
        atoms = [text for text in vocabulary.added if text in joined and re.search(r"[^\w\s].*[^\w\s]", text)]
        atoms.sort(key=lambda text: (-len(text), text))
        self._mask_of = {text: chr(0xD800 + i) + text[1:] for i, text in enumerate(atoms)}
        self._unmask = {ord(mask[0]): text[0] for text, mask in self._mask_of.items()}
        self._atoms = re.compile("|".join(map(re.escape, atoms)) or "(?!)")
        hidden = vocabulary.special if skip_special else ()
        self.masks = {i: HIDDEN * len(self.piece(i).decode(errors="replace")) for i in hidden}
        self.masks |= {vocabulary.added[text]: mask for text, mask in self._mask_of.items()}

    def piece(self, token: int) -> bytes:
        return self._pieces[token] if 0 <= token < len(self._pieces) else b""

    def whole_text(self, token: int) -> str | None:
        """The token's text, if it is an ordinary token of whole characters."""
        try:
            return None if token in self.masks else self.piece(token).decode()
        except UnicodeDecodeError:
            return None

    def spell(self, text: str) -> str:
        """A marker's text as the lexer sees it when the model writes that marker."""
        return self._atoms.sub(lambda atom: self._mask_of[atom[0]], text)

    def visible(self, text: str) -> Iterator[tuple[int, str]]:
        """The runs of `text` between hidden tokens, unmasked, each with its offset."""
        for run in _VISIBLE.finditer(text):
            yield run.start(), run[0].translate(self._unmask)
