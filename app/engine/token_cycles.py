"""Finds exact cycles in an output: the loops that end reasoning, and those of `repetition_detection`.

Tokens are read as the characters of a string, so that searching and comparing run in C. A period's "match" is
the number of the newest tokens that equal the token one period before them.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.sampling_params import RepetitionDetectionParams

MAX_PERIOD = 1024
# A cycle is closed after this many tokens or this many periods, whichever is more.
LOOP_TOKENS = 512
LOOP_PERIODS = 4
# It is found this much sooner, so that the drafts of one step can't carry it past the place for the closer.
LOOP_NOTICE = 16


def loop_length(period: int) -> int:
    """The tokens that a cycle of this period must last to be a loop."""
    return max(LOOP_TOKENS, LOOP_PERIODS * period) - LOOP_NOTICE


def _as_text(tokens: Sequence[int]) -> str:
    return "%c" * len(tokens) % tuple(tokens)  # Four times as fast as joining each `chr`.


def _period_matching(text: str, match: int, min_period: int, max_period: int) -> int | None:
    """The shortest period within these bounds that has a match of this length or more."""
    start = len(text) - match
    if start < min_period:
        return None
    found = text.rfind(text[start:], max(start - max_period, 0), len(text) - min_period)
    return None if found < 0 else start - found


def _match_of(text: str, period: int, known: int) -> int:
    """A period's match, which is at least `known`, by bisection."""
    most = len(text) - period
    while known < most:
        tried = (known + most + 1) // 2
        if text.endswith(text[-tried:-known], 0, -known - period):
            known = tried
        else:
            most = tried - 1
    return known


class LoopFinder:
    """Finds the first length at which a growing output ends in a loop.

    The result depends on the tokens alone, not on how often or how late they are read. Yet few lengths are
    looked at, since a match grows by one token at most with each token: a look also tells how many more must
    pass before any period could have a loop. In ordinary text that is 240.
    """

    __slots__ = ("_length", "_text", "next_look")

    def __init__(self, first_look: int | None = None) -> None:
        """`first_look` may be any length up to that of the shortest loop, which is the default."""
        self.next_look = loop_length(1) if first_look is None else first_look
        # The length of the output at the last look, and its newest tokens then.
        self._length = 0
        self._text = ""

    def read(self, output: Sequence[int]) -> int | None:
        """Read on in the whole output so far. Returns its length at its first loop, if it has had one."""
        while self.next_look <= len(output):
            text = self._text + _as_text(output[self._length : self.next_look])
            self._length, self._text = self.next_look, text[-loop_length(MAX_PERIOD) :]
            wait = _tokens_until_loop(self._text)
            if wait <= 0:
                return self._length
            self.next_look += wait
        return None


def _tokens_until_loop(text: str) -> int:
    """How many more tokens must follow, at least, before `text` ends in a loop.

    `short` is the longest period for which `LOOP_TOKENS` decides. Its loop needs the least match, so no
    period with a match below `short` has one within the first `wait`. Of the others, only those count that
    match more than all shorter ones do. A longer period that matches no more either has further to go, or
    is a multiple within the same cycle.
    """
    short = LOOP_TOKENS // LOOP_PERIODS
    wait = loop_length(short) - 2 * short
    period, match = 0, short - 1
    while found := _period_matching(text, match + 1, period + 1, MAX_PERIOD):
        period, match = found, _match_of(text, found, match + 1)
        wait = min(wait, loop_length(period) - period - match)
    return wait


def ends_in_repetition(output: Sequence[int], params: "RepetitionDetectionParams") -> bool:
    """Whether the output ends in `min_count` copies of a pattern of a size that `params` allow.

    This replaces vLLM's check, which gives the same answer. That runs for every token, and compares token
    after token in Python for each size, so a request could take a second of every step.
    """
    size, max_size, count = max(params.min_pattern_size, 1), params.max_pattern_size, params.min_count
    if size > max_size or count < 2:
        return False
    text = _as_text(output[-max_size * count :])
    # Each larger size needs a longer match, so those that lack even this one's are passed over.
    while found := _period_matching(text, size * (count - 1), size, max_size):
        if found == size:
            return True
        size = found
    return False
