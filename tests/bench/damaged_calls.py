"""What becomes of every valid call with one marker damaged: `python -m tests.bench.damaged_calls`.

Exits with 1 if a finished call is wrong or holds markup, or if a call's markup reaches the content.
"""

import sys
from collections import Counter

from tests.parsers.damage import ACCEPTABLE, FORMATS, damaged, outcome, parse
from tests.parsers.harness import TOKENIZERS


def main():
    total = Counter()
    print(f"{'family':18}{'cases':>6}" + "".join(f"{name:>12}" for name in (*ACCEPTABLE, "bad")))
    for family in FORMATS:
        counts = Counter(
            outcome(family, case, parse(family, case.text, TOKENIZERS[markers], seed + 1))
            for seed, case in enumerate(damaged(family))
            for markers in ("added", "text")
        )
        total += counts
        show(family.name, counts)
    show("all", total)
    return not total.keys() <= set(ACCEPTABLE)


def show(name, counts):
    shares = [counts[each] for each in ACCEPTABLE]
    shares.append(counts.total() - sum(shares))
    print(f"{name:18}{counts.total():6}" + "".join(f"{share / counts.total():12.1%}" for share in shares))


if __name__ == "__main__":
    sys.exit(main())
