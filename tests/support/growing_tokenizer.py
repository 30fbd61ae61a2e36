"""The base of the tokenizers that cut text at random places, in the middle of a character too."""

from parsers import Vocabulary


class GrowingTokenizer:
    """Its vocabulary begins with the added tokens, and grows by whatever pieces the text is cut into."""

    def __init__(self, added, special=()):
        self.added = {text: token for token, text in enumerate(added)}
        special_ids = frozenset(self.added[text] for text in special)
        self.vocabulary = Vocabulary([text.encode() for text in added], self.added, special_ids)
        self._ids = {}

    def piece(self, data):
        if data not in self._ids:
            self._ids[data] = len(self.vocabulary.pieces)
            self.vocabulary.pieces.append(data)
        return self._ids[data]

    def cut(self, text, rng, longest):
        """Tokens of 1 to `longest` bytes, whatever markers the text holds."""
        data, tokens = text.encode(), []
        while data:
            size = rng.randint(1, longest)
            tokens.append(self.piece(data[:size]))
            data = data[size:]
        return tokens

    def cut_parts(self, parts, rng, longest):
        """A part that is an added token stays whole. The others are cut."""
        tokens = []
        for part in parts:
            tokens += [self.added[part]] if part in self.added else self.cut(part, rng, longest)
        return tokens
