"""Whether honest text is taken for a loop: `python -m benchmarks.false_loops PATH...`.

Each file at or under a path is read as one output, by each tokenizer. A line for each path gives its tokens,
the files that would have been closed, and the exact run in the others that came nearest to it.
Exits with 1 if any would have been closed.
"""

import argparse
import sys
from array import array
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import AutoTokenizer

from app.engine.token_cycles import MAX_PERIOD, LoopFinder, loop_length
from tests.support.templates import SMOLLM2, SMOLLM3


class Run(NamedTuple):
    """Tokens that repeat exactly, for two periods or more."""

    # Its length over that of a loop with its period.
    share: float = 0
    length: int = 0
    period: int = 0
    start: int = 0


def nearest_run(tokens):
    """The run that is nearest to a loop, or furthest past one. It tries every period, as a second opinion."""
    nearest, tokens = Run(), np.array(tokens, np.int32)
    for period in range(1, min(MAX_PERIOD, len(tokens) // 2) + 1):
        # Runs of matches begin at the even edges, and end at the odd ones.
        edges = np.flatnonzero(np.diff(tokens[period:] == tokens[:-period], prepend=False, append=False))
        matches = edges[1::2] - edges[::2]
        if len(matches) and (match := int(matches.max())) >= period:
            length, start = match + period, int(edges[2 * matches.argmax()])
            if (share := length / loop_length(period)) > nearest.share:  # So a multiple never wins a tie.
                nearest = Run(share, length, period, start)
    return nearest


def described(path, run, tokens, tokenizer):
    cycle = tokenizer.decode(tokens[run.start : run.start + run.period])
    return f"{path.name}: {run.length} tokens, {run.share:.0%} of a loop, period {run.period}, {cycle[:48]!r}"


def report(path, tokenizer):
    """Print the findings for one path. Returns how many of its files have a loop."""
    files = [path] if path.is_file() else sorted(each for each in path.rglob("*") if each.is_file())
    total, alarms, nearest = 0, [], (Run(), "nothing repeats")
    for file in files:
        tokens = tokenizer.encode(file.read_text(errors="replace"), add_special_tokens=False, verbose=False)
        total += len(tokens)
        run = nearest_run(tokens)
        has_loop = LoopFinder().read(memoryview(array("i", tokens))) is not None
        assert has_loop == (run.share >= 1), file
        if has_loop:
            alarms.append(described(file, run, tokens, tokenizer))
        elif run > nearest[0]:
            nearest = run, described(file, run, tokens, tokenizer)
    print(f"  {path.name}: {total:,} tokens in {len(files)} files, {len(alarms)} closed")
    for alarm in alarms:
        print(f"    closed: {alarm}")
    print(f"    nearest: {nearest[1]}", flush=True)
    return len(alarms)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    # SmolLM2's has a token for each digit, and so makes the longest runs of numbers.
    parser.add_argument("--tokenizers", nargs="+", default=[SMOLLM3, SMOLLM2])
    arguments = parser.parse_args()
    alarms = 0
    for name in arguments.tokenizers:
        print(name)
        tokenizer = AutoTokenizer.from_pretrained(name)
        alarms += sum(report(path, tokenizer) for path in arguments.paths)
    return alarms > 0


if __name__ == "__main__":
    sys.exit(main())
