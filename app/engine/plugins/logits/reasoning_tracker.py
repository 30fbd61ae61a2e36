"""Decides, from a row's output alone, which token must come next to close the reasoning in time.

A marker that is plain text merges with its neighbours (`.</`, `think`, `>\n\n`), so a token's id alone says
nothing. What matters is its effect: for each state, the state after all of its bytes. A vocabulary has only
some hundreds of different effects, so the table has a row for each effect, and each token points to one.

This runs inside an engine step, the first time that a format is seen. So all tokens advance together, a byte
at a time, and an effect is worked out only for a pair of an effect and a byte's column that is new.

The family's automaton says where an output stands after each token. `app/engine/forced_tokens.py` adds the
phases of a limit and the states of the ending to it.

No method waits for the device.
"""

import numpy as np
import torch

from app.engine.constraints import GRACE, ReasoningFormat
from app.engine.forced_tokens import EndingRule, Phase
from app.processors import PADDING, upload
from parsers import Vocabulary
from parsers.introspection import Place, ReasoningAutomaton

# The effect of a token with no text, and of the padding id.
NO_EFFECT = 0
_UNKNOWN = -1
# Among the forced tokens, this stands for the request's own first one: the lead-in, or else the closer.
_FIRST_TOKEN = -2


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
    """Numbers the different effects that runs of bytes have on an automaton's states."""

    def __init__(self, automaton: ReasoningAutomaton) -> None:
        self._by_column = np.array(automaton.transitions, np.int16).T
        self._columns, states = self._by_column.shape
        self.rows = [np.arange(states, dtype=np.int16)]
        self._numbers = {self.rows[NO_EFFECT].tobytes(): NO_EFFECT}
        # For each effect and column, the effect of both in turn.
        self._extended = np.empty(0, np.int32)

    def extend(self, effects: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The number of each effect, when one more byte of the given column follows it."""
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


class ReasoningTracker:
    """Follows outputs through one format's automaton, with its tables on the device."""

    def __init__(self, form: ReasoningFormat, vocabulary: VocabularyBytes, device: torch.device) -> None:
        automaton = form.automaton
        self.automaton = automaton
        effect_of, effects, forced = _with_ending(form, *token_table(automaton, vocabulary))
        self.state_count = effects.shape[1]
        self._effect_of = upload(effect_of, device)  # [phase, token]
        self._effects = upload(effects.astype(np.int64), device)  # [effect, state]
        self._forced = upload(forced, device)  # [phase, state]
        self._in_reasoning = upload([place is Place.REASONING for place in automaton.places], device)
        self._before_text = upload(automaton.before_text, device)

    def opening_length(self, head: torch.Tensor) -> torch.Tensor:
        """How many tokens come before the first of the reasoning, for rows that begin outside the block.

        `head` is `[rows, n]`, the start of each output, padded on the right with -1.
        """
        effects = self._effect_of[Phase.FREE][head].long()
        states = [effects.new_full(effects.shape[:1], self.automaton.undecided_start)]
        for effect in effects.unbind(dim=1):
            states.append(self._effects[effect, states[-1]])
        path = torch.stack(states, dim=1)
        opening = ~self._in_reasoning[path[:, :-1]] & self._before_text[path[:, 1:]] & (head != PADDING)
        return opening.cumprod(dim=1).sum(dim=1)

    def advance(self, states: torch.Tensor, tokens: torch.Tensor, past_due: torch.Tensor) -> torch.Tensor:
        """Each row's state after its `[rows, n]` tokens, where n is a power of two and -1 is padding.

        `past_due` says for each row how far its first token lies past the position that is due.

        Going token by token would launch a kernel for each, and there may be thousands to catch up with.
        But an effect is a function from state to state, and two neighbours compose into one with a gather.
        So the number of effects is halved until one is left.
        """
        offsets = torch.arange(tokens.shape[1], device=tokens.device)
        effects = self._effects[self._effect_of[_phases(past_due[:, None] + offsets), tokens]]
        while effects.shape[1] > 1:
            effects = effects[:, 1::2].gather(2, effects[:, 0::2])
        return effects[:, 0].gather(1, states[:, None])[:, 0]

    def forced_tokens(
        self, states: torch.Tensor, past_due: torch.Tensor, first_tokens: torch.Tensor
    ) -> torch.Tensor:
        """The token that each row must sample, or -1 where it is free."""
        tokens = self._forced[_phases(past_due), states]
        return torch.where(tokens == _FIRST_TOKEN, first_tokens, tokens)


def _phases(past_due: torch.Tensor) -> torch.Tensor:
    return (past_due >= 0).long() + (past_due >= GRACE)


def _with_ending(
    form: ReasoningFormat, effect_of: np.ndarray, effects: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tables for all phases: each token's effect, the effects, and the token that each state forces."""
    rule = EndingRule(form)
    ending = rule.tokens
    # A grammar may refuse the next token of the ending. Any other then counts as it would have anyway.
    ordinary = [form.automaton.open_start]
    for token in ending[:-1]:
        ordinary.append(effects[effect_of[token], ordinary[-1]])
    effects = np.concatenate([effects, effects[:, ordinary[1:]]], axis=1)
    effects[NO_EFFECT] = np.arange(effects.shape[1])

    by_phase = np.tile(effect_of, (len(Phase), 1))
    forced = np.full((len(Phase), effects.shape[1]), PADDING)
    added: list[np.ndarray] = []
    for phase in (Phase.DUE, Phase.OVERDUE):
        changed = {token: effects[effect_of[token]].copy() for token in ending}
        for state in range(rule.state_count):
            if (forced_token := rule.forced_token(state, phase, _FIRST_TOKEN)) is not None:
                forced[phase, state] = forced_token
                for token, following in rule.steps(state).items():
                    changed[token][state] = following
        for token, effect in changed.items():
            by_phase[phase, token] = len(effects) + len(added)
            added.append(effect)
    return by_phase, np.concatenate([effects, added]), forced
