"""From an automaton that reads bytes to one that reads whole tokens.

A marker that is plain text merges with its neighbours (`.</`, `think`, `>\\n\\n`), so a token's id alone says
nothing. What matters is its effect: for each state, the state after all of its bytes. A vocabulary has only
some hundreds of different effects, so the table has a row for each effect, and each token points to one.

This runs inside an engine step, the first time that a format is seen. So all tokens advance together, a byte
at a time, and an effect is worked out only for a pair of an effect and a byte's column that is new.
"""

import numpy as np

from parsers import Vocabulary
from parsers.introspection import ReasoningAutomaton

# The effect of a token with no text, and of the padding id.
NO_EFFECT = 0
_UNKNOWN = -1


class VocabularyBytes:
    """The tokens' bytes, laid out once at start-up, by their place within the token."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        pieces = vocabulary.pieces[:vocab_size]
        lengths = np.array([len(piece) for piece in pieces])
        joined = np.frombuffer(b"".join(pieces), np.uint8)
        self.size = vocab_size
        self.special = [token for token in vocabulary.special if token < vocab_size]
        self.longest_first = np.argsort(-lengths, kind="stable")
        starts = (lengths.cumsum() - lengths)[self.longest_first]
        # For each place, the byte there of each token that is long enough, in the order of `longest_first`.
        self.by_place = [
            joined[starts[: np.count_nonzero(lengths > place)] + place] for place in range(lengths.max())
        ]


class _Effects:
    def __init__(self, automaton: ReasoningAutomaton) -> None:
        self._by_column = np.array(automaton.transitions, np.int16).T
        self._columns, states = self._by_column.shape
        self.rows = [np.arange(states, dtype=np.int16)]
        self._numbers = {self.rows[NO_EFFECT].tobytes(): NO_EFFECT}
        # For each effect and column, the effect of both in turn.
        self._extended = np.empty(0, np.int32)

    def extend(self, effects: np.ndarray, columns: np.ndarray) -> np.ndarray:
        missing = len(self.rows) * self._columns - len(self._extended)
        if missing:
            self._extended = np.append(self._extended, np.full(missing, _UNKNOWN, np.int32))
        pairs = effects * self._columns + columns
        is_new = np.zeros(len(self._extended), bool)
        is_new[pairs] = True
        for pair in np.flatnonzero(is_new & (self._extended == _UNKNOWN)).tolist():
            effect, column = divmod(pair, self._columns)
            self._extended[pair] = self._number(self._by_column[column].take(self.rows[effect]))
        return self._extended[pairs]

    def of_column(self, column: int) -> int:
        return self._number(self._by_column[column])

    def _number(self, row: np.ndarray) -> int:
        number = self._numbers.setdefault(row.tobytes(), len(self.rows))
        if number == len(self.rows):
            self.rows.append(row)
        return number


def token_table(automaton: ReasoningAutomaton, vocabulary: VocabularyBytes) -> tuple[np.ndarray, np.ndarray]:
    """Each token's effect, and the effects as `[effect, state]`. One more entry serves the padding id, -1."""
    effects = _Effects(automaton)
    byte_columns = np.array(automaton.byte_columns, np.int32)
    so_far = np.full(len(vocabulary.longest_first), NO_EFFECT, np.int32)
    for at_place in vocabulary.by_place:
        count = len(at_place)
        so_far[:count] = effects.extend(so_far[:count], byte_columns[at_place])
    effect_of = np.full(vocabulary.size + 1, NO_EFFECT, np.int32)
    effect_of[vocabulary.longest_first] = so_far
    effect_of[vocabulary.special] = effects.of_column(automaton.special_column)
    for token, column in automaton.token_columns.items():
        if token < vocabulary.size:
            effect_of[token] = effects.of_column(column)
    # Most effects belong only to the starts of tokens.
    is_used = np.zeros(len(effects.rows), bool)
    is_used[effect_of] = True
    renumbered = (is_used.cumsum() - 1).astype(np.int32)
    return renumbered[effect_of], np.stack([effects.rows[effect] for effect in np.flatnonzero(is_used)])
