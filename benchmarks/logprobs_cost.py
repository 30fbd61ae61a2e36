"""What the fast paths of `logprobs` save: `python -m benchmarks.logprobs_cost`.

Each is timed in CPU time against its plain form, for one token with five alternatives.
"""

import time
import timeit

from msgspec import json

from logprobs import Aligner, Entry, TokenText
from tests.logprobs.plain import aligned_plainly, plain_objects

TOKEN_TEXT = TokenText([b" the", b" tide", b" harbour", b",", b" turns"])
ENTRY = Entry(0, -0.25, 1, [0, 1, 2, 3, 4], [-0.25, -2.5, -3.125, -4.75, -6.5])
ALIGNER = Aligner("answer")
PATHS = {
    "aligning a whole token": (
        lambda: ALIGNER.pass_through(ENTRY, "answer", 4),
        lambda: aligned_plainly(ALIGNER, ENTRY, "answer", 0, 4),
    ),
    "encoding its objects": (
        lambda: json.encode(TOKEN_TEXT.objects([ENTRY])),
        lambda: json.encode(plain_objects(TOKEN_TEXT, [ENTRY])),
    ),
}


def microseconds(work):
    return min(timeit.repeat(work, timer=time.process_time, number=10_000, repeat=5)) * 100


if __name__ == "__main__":
    print(f"{'us a token':30}{'fast':>8}{'plain':>8}")
    for name, (fast, plain) in PATHS.items():
        print(f"{name:30}{microseconds(fast):8.2f}{microseconds(plain):8.2f}")
