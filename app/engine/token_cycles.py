"""Finds exact cycles in an output: the loops that end reasoning, and those of `repetition_detection`.

Tokens are read as the characters of a string, so that searching and comparing run in C. A period's "match" is
the number of the newest tokens that equal the token one period before them.
"""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from vllm.sampling_params import RepetitionDetectionParams

MAX_PERIOD = 1024
# A cycle is closed after this many tokens or this many periods, whichever is more.
LOOP_TOKENS = 512
LOOP_PERIODS = 4
# It is found this much sooner, so that the drafts of one step can't carry it past the place for the closer.
LOOP_NOTICE = 16
# In most text no period matches this many tokens.
_RARE_MATCH = 32


def loop_length(period: int) -> int:
    """The tokens that a cycle of this period must last to be a loop."""
    return max(LOOP_TOKENS, LOOP_PERIODS * period) - LOOP_NOTICE


def _as_text(tokens: memoryview) -> str:
    """Tokens of 32 bits, at least one, as characters. NumPy takes any id, but drops zeros at the end."""
    text: str = np.frombuffer(tokens, f"U{len(tokens)}").item()
    return text.ljust(len(tokens), "\0")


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
    pass before any period could have a loop. In ordinary text that is 336.
    """

    __slots__ = ("earliest",)

    def __init__(self) -> None:
        # No shorter output ends in a loop.
        self.earliest = loop_length(1)

    def read(self, output: memoryview) -> int | None:
        """Read on in the whole output so far. Returns its length at its first loop, if it has had one."""
        length = 0
        while length < len(output):
            length = min(self.earliest, len(output))
            wait = _tokens_until_loop(output[:length])
            if wait <= 0:
                return length
            self.earliest = max(self.earliest, length + wait)
        return None


def _tokens_until_loop(output: memoryview) -> int:
    """How many more tokens must follow, at least, before the output ends in a loop.

    `short` is the longest period for which `LOOP_TOKENS` decides, and its loop needs the least match. So
    periods that match fewer tokens than `short` need no closer look. Of the others, only those count that
    match more than all shorter ones do. A longer period that matches no more has further to go, or is a
    multiple within the same cycle.
    """
    short = LOOP_TOKENS // LOOP_PERIODS
    least_needed, rare = loop_length(short) - short, min(_RARE_MATCH, short)
    if not _period_matching(_as_text(output[-MAX_PERIOD - rare :]), rare, 1, MAX_PERIOD):
        return least_needed - rare
    text = _as_text(output[-loop_length(MAX_PERIOD) :])
    wait, period, match = least_needed - short, 0, short - 1
    while found := _period_matching(text, match + 1, period + 1, MAX_PERIOD):
        period, match = found, _match_of(text, found, match + 1)
        wait = min(wait, loop_length(period) - period - match)
    return wait


def ends_in_repetition(output: Sequence[int], params: "RepetitionDetectionParams") -> bool:
    """Whether the output ends in `min_count` copies of a pattern of a size that `params` allow.

    This replaces vLLM's check, which gives the same answer. That runs for every token, and compares token
    after token in Python for each size, so one sequence could take 100 ms of every step.
    """
    size, max_size, count = max(params.min_pattern_size, 1), params.max_pattern_size, params.min_count
    if size > max_size or count < 2:
        return False
    text = _as_text(memoryview(array("I", output[-max_size * count :])))
    # Each larger size needs a longer match, so those that lack even this one's are passed over.
    while found := _period_matching(text, size * (count - 1), size, max_size):
        if found == size:
            return True
        size = found
    return False
