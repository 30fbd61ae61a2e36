"""What becomes of damaged calls, by kind of damage: `python -m benchmarks.damaged_calls [SEED]`.

Exits with 1 if a call that may be run is not the one that was meant.
"""

import sys
from collections import Counter, defaultdict

from parsers import Parser
from tests.parsers.damage import FORMATS, RESULTS, cases, result
from tests.parsers.harness import TOKENIZERS


def main(seed="0"):
    counts = defaultdict(Counter)
    for family in FORMATS:
        for number, case in enumerate(cases(family, seed), start=1):
            tokenizer = TOKENIZERS["added" if number % 2 else "text"]
            parser = Parser(family, tokenizer.vocabulary, tools=case.tools)
            found = result(family, case, parser.parse(tokenizer.encode(case.text, number)))
            counts[case.kind][found] += 1
            if found == "wrong":
                print(family.name, repr(case.text))
    counts["all"] = sum(counts.values(), Counter())
    print(f"{'damage':24}{'cases':>6}" + "".join(f"{name:>11}" for name in RESULTS))
    for kind, row in counts.items():
        print(f"{kind:24}{row.total():6}" + "".join(f"{row[name] / row.total():11.1%}" for name in RESULTS))
    return counts["all"]["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
