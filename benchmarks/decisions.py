"""How often `/v1/decisions` gives the right answer to the questions of `labelled_decisions.py`.

It starts granite-4.0-350m on the CPU, or asks the server at --url. The cases are few and easy: they show
whether a model and its template take to the prompt at all, and rank no models.
"""

import argparse
from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from statistics import mean

import openai

from benchmarks.labelled_decisions import CASES
from tests.support.server import Server


def likeliest(answer):
    """The answer in the form of a case's right one."""
    if answer.type == "predicate":
        return answer.probability > 0.5
    return max(answer.probabilities, key=lambda each: each.probability).value


def ordered_pairs(answers, rights):
    """For each two inputs of which one should get the higher probability or score: whether it does."""
    values = [each.probability if each.type == "predicate" else each.score for each in answers]
    pairs = product(zip(values, rights, strict=True), repeat=2)
    return [high > low for (high, above), (low, below) in pairs if above > below]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decisions", description=__doc__)
    parser.add_argument("--url", help="of a running server, with /v1. Its key is in OPENAI_API_KEY")
    url = parser.parse_args().url
    right, chance, ordered, refusals = defaultdict(list), defaultdict(list), defaultdict(list), 0
    with ExitStack() as stack:
        client = (
            openai.OpenAI(base_url=url) if url else stack.enter_context(Server.granite()).wait_ready().openai
        )
        model = client.models.list().data[0].id
        for question, inputs in CASES:
            kind, answers, rights = question["type"], [], []
            for text, expected in inputs.items():
                (answer,) = client.decisions.create(model=model, input=text, questions=[question]).answers
                refusals += answer.type == "refusal"
                right[kind].append(answer.type != "refusal" and likeliest(answer) == expected)
                chance[kind].append(1 / len(question.get("choices") or question.get("levels") or "ab"))
                if answer.type != "refusal":
                    answers.append(answer)
                    rights.append(expected)
            if kind != "choice":
                ordered[kind] += ordered_pairs(answers, rights)
    print("| Questions | Right | By chance | Pairs in the right order |\n|---|---|---|---|")
    for kind, marks in right.items():
        pairs = f"{sum(ordered[kind])} of {len(ordered[kind])}" if ordered[kind] else ""
        print(f"| {kind} | {sum(marks)} of {len(marks)} | {mean(chance[kind]) * len(marks):.1f} | {pairs} |")
    print(f"{refusals} refusals, from {model}.")


if __name__ == "__main__":
    main()
