"""How many chat templates read back, and how long the choice of a family takes.

python -m benchmarks.read_back [--renamed] [FOLDER...] checks trl's templates and those in each folder.
"""

import argparse
from collections import Counter
from pathlib import Path
from statistics import median

from app.prompt import PromptError
from tests.support.read_back import Subject, Verdict, renamed
from tests.support.templates import TEMPLATES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--renamed", action="store_true", help="give every marker another name")
    parser.add_argument("--without-trl", action="store_true")
    arguments = parser.parse_args()
    folders = arguments.folders if arguments.without_trl else [TEMPLATES, *arguments.folders]
    verdicts, derived, seconds = Counter(), 0, {}
    for path in (path for folder in folders for path in sorted(folder.glob("*.jinja"))):
        source = path.read_text()
        try:
            subject = Subject(renamed(source) if arguments.renamed else source)
        except PromptError as error:
            print(f"{path.stem}: {error.message}")
            continue
        seconds[path.stem] = subject.seconds
        verdict = subject.verdict()
        verdicts[verdict] += 1
        derived += verdict is Verdict.READ and subject.family.name == "derived"
        if verdict in (Verdict.TEXT, Verdict.WRONG):
            print(f"{path.stem} ({subject.family.name}) {verdict.value}")
            for _, evidence in subject.problems():
                print(f"    {evidence}")
    writing = verdicts.total() - verdicts[Verdict.NO_CALLS]
    print(f"Of {writing} templates that write calls:")
    for verdict in (Verdict.READ, Verdict.TEXT, Verdict.WRONG):
        print(f"    {verdict.value}: {verdicts[verdict]}")
    print(f"    reads back by a derived family: {derived}")
    slowest = max(seconds, key=seconds.get)
    print(f"CPU seconds to choose a family: median {median(seconds.values()):.2f}")
    print(f"    at most {seconds[slowest]:.2f}, for {slowest}")


if __name__ == "__main__":
    main()
