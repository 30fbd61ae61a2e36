"""From token ids to the text that the lexer reads.

Where the tokenizer has a token for a marker, only that token is the marker, and the lexer must tell it from
the same characters in ordinary tokens. So such a token is masked: it reaches the lexer with a surrogate for
its first character, and the lexer's patterns are spelled in the same way. Decoded text never holds a
surrogate. A special token that is to be skipped becomes a run of `HIDDEN`. Masks keep the length of the text,
so offsets stay true.
"""

import re
from collections.abc import Iterable

from parsers.vocabulary import Vocabulary

HIDDEN = "\udffe"
_PUNCTUATED = re.compile(r"[^\w\s].*[^\w\s]")
_VISIBLE = re.compile(f"[^{HIDDEN}]+")


class Scanner:
    def __init__(self, vocabulary: Vocabulary, marker_texts: Iterable[str], *, skip_special: bool) -> None:
        self._pieces = vocabulary.pieces
        joined = "\0".join(set(marker_texts))
        # Tokenizers also add words and whitespace, which are no more markers for that. A special token such
        # as `<function` is one, since it would be hidden otherwise.
        atoms = [
            text
            for text, token in vocabulary.added.items()
            if text and text in joined and (token in vocabulary.special or _PUNCTUATED.search(text))
        ]
        atoms.sort(key=lambda text: (-len(text), text))
        # A token such as `｜DSML｜` is only a part of tags, and also stands in their near misses.
        tags = [text for text in atoms if text[0] in "<[]" or text[-1] in ">]"]
        self._tags = re.compile("|".join(map(re.escape, tags)) or "(?!)")
        self._mask_of = {
            text: chr((0xD800 if text in tags else 0xDC00) + i) + text[1:] for i, text in enumerate(atoms)
        }
        self._unmask = {ord(mask[0]): text[0] for text, mask in self._mask_of.items()}
        self._atoms = re.compile(f"({'|'.join(map(re.escape, atoms)) or '(?!)'})")
        self.marker_tokens = {text: vocabulary.added[text] for text in atoms}
        hidden = vocabulary.special if skip_special else ()
        self.masks = {i: HIDDEN * len(self.piece(i).decode(errors="replace")) for i in hidden}
        self.masks |= {vocabulary.added[text]: mask for text, mask in self._mask_of.items()}

    def piece(self, token: int) -> bytes:
        if 0 <= token < len(self._pieces):
            return self._pieces[token]
        return b""

    def whole_text(self, token: int) -> str | None:
        """The token's text, if it is an ordinary token of whole characters."""
        if token in self.masks:
            return None
        try:
            return self.piece(token).decode()
        except UnicodeDecodeError:
            return None

    def spell(self, text: str) -> str:
        """A marker's text as the lexer sees it when the model writes that marker."""
        return self._atoms.sub(lambda atom: self._mask_of[atom[0]], text)

    def spells_out_a_token(self, text: str) -> bool:
        """Whether the lexer's `text` has the characters of a tag's token in ordinary ones."""
        return self._tags.search(text) is not None

    def split(self, text: str) -> list[str | int]:
        """A marker's text as runs of ordinary text and the ids of its tokens."""
        return [self.marker_tokens.get(part, part) for part in self._atoms.split(text) if part]

    def visible(self, text: str) -> list[tuple[int, str]]:
        """The runs of `text` between hidden tokens, unmasked, each with its offset."""
        return [(run.start(), run[0].translate(self._unmask)) for run in _VISIBLE.finditer(text)]

    def unmask(self, text: str) -> str:
        return "".join(run for _, run in self.visible(text))
