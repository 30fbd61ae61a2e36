"""The rule by which a limit forces the end of the reasoning, and the positions at which it did.

A position in the output has a phase: free, due once the limit is reached, and overdue `GRACE` tokens later.
When due, the ending (the lead-in and the closer) is forced into plain reasoning, but a marker that is under
way may finish or fail first, since it may be the head of a call. When overdue, the ending is forced there
too, which makes that marker text. It is never forced into a JSON object that may yet be a call.

The ending has states of its own, one after each of its tokens, which only a due position can enter. They keep
an ending going after the parser has left the reasoning, as it does at the first token of gpt-oss's closer.
A model that writes that token earlier, by itself, remains free to go on to a call.

Workers make tables of this rule, in `plugins/logits/reasoning_tracker.py`. They tell nobody what they force,
and need not: it depends on the output alone. So the front-end follows the same rule over the tokens that it
gets, and finds the same positions whatever drafts, preemptions or restarts there were.
"""

from enum import IntEnum

from app.engine.constraints import GRACE, ReasoningFormat, WorkerLimit
from parsers import Vocabulary
from parsers.introspection import Place

# The budget counts from the end of the opener, or from here if the opener has not ended by then.
OPENING_TOKENS = 24


class Phase(IntEnum):
    """Where a position in the output stands against the limit."""

    FREE = 0
    DUE = 1
    OVERDUE = 2


_CLOSABLE = {Phase.FREE: (), Phase.DUE: (Place.REASONING,), Phase.OVERDUE: (Place.REASONING, Place.UNDECIDED)}


class EndingRule:
    """What a format's automaton gains under a limit: the states of the ending, and the ways into them."""

    def __init__(self, form: ReasoningFormat) -> None:
        self.tokens = [*form.lead_in, *form.closer]
        self._form = form
        # The states from this one on are the ending's.
        self.first_state = len(form.automaton.places)
        self.state_count = self.first_state + len(self.tokens) - 1
        # The state after each token of the ending.
        self._written = [*range(self.first_state, self.state_count), form.automaton.ended]

    def forced_token(self, state: int, phase: Phase, first_token: int) -> int | None:
        """The token that must follow, if any. A request's ending begins with its `first_token`."""
        if state < self.first_state:
            return first_token if self._form.automaton.places[state] in _CLOSABLE[phase] else None
        return None if phase is Phase.FREE else self.tokens[state - self.first_state + 1]

    def steps(self, state: int) -> dict[int, int]:
        """The tokens that begin or continue the ending where one is forced, each with its next state."""
        if state < self.first_state:
            closer_at = len(self._form.lead_in)
            return {self.tokens[closer_at]: self._written[closer_at], self.tokens[0]: self._written[0]}
        index = state - self.first_state + 1
        return {self.tokens[index]: self._written[index]}


class ForcedTokens:
    """Follows one output, token by token, and notes where its limit left the model no choice."""

    def __init__(self, limit: WorkerLimit, vocabulary: Vocabulary) -> None:
        self.positions: list[int] = []
        form = ReasoningFormat.unpack(limit.packed_format)
        self._automaton, self._rule = form.automaton, EndingRule(form)
        self._limit = limit
        self._vocabulary = vocabulary
        self._state = form.automaton.start(limit.starts_open)
        self._length = 0
        # The tokens before the first of the reasoning, as far as they have come.
        self._opening = 0

    def read(self, token: int) -> None:
        """Take the output's next token."""
        state, limit, automaton = self._state, self._limit, self._automaton
        if state == automaton.ended:
            return
        position, following = self._length, None
        past_due = position - min(self._opening + limit.budget, limit.close_by)
        if past_due >= 0:
            phase = Phase.DUE if past_due < GRACE else Phase.OVERDUE
            forced = self._rule.forced_token(state, phase, limit.first_token)
            if forced is not None:
                following = self._rule.steps(state).get(token)
            if token == forced:  # It is another only where a grammar has refused the forced one.
                self.positions.append(position)
        if following is None:
            following = self._after_text(state, token)
        if self._opening == position < OPENING_TOKENS and self._is_opening(state, following):
            self._opening += 1
        self._state, self._length = following, position + 1

    def _after_text(self, state: int, token: int) -> int:
        """The state after a token that is no part of the ending. An ending that it breaks off is text."""
        automaton, rule, vocabulary = self._automaton, self._rule, self._vocabulary
        if state >= rule.first_state:
            if all(automaton.step(each, token, vocabulary) == each for each in range(rule.first_state)):
                return state  # A token without text breaks nothing off.
            written = rule.tokens[: state - rule.first_state + 1]
            state = automaton.after(automaton.open_start, written, vocabulary)
        return automaton.step(state, token, vocabulary)

    def _is_opening(self, state: int, following: int) -> bool:
        automaton = self._automaton
        return automaton.places[state] is not Place.REASONING and automaton.before_text[following]
