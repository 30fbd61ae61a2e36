"""Measures structured output on a sample of JSON Schemas.

    python -m benchmarks.schemas SAMPLE.jsonl.gz [--verbose]

Each line of the sample has an `id`, a `schema`, and `tests` that each have `data` and `valid`. Instances are
written by `json.dumps` and tokenized by SmolLM3's tokenizer. Times are CPU times. Compiling is all that a new
schema costs: the job in the sandbox from its fork on, and the engine's own compile.
"""

import argparse
import asyncio
import gzip
import json
import re
from collections import Counter
from time import thread_time

import numpy as np
from transformers import AutoTokenizer

from tests.support.templates import SMOLLM3

MAX_TIMED_TOKENS = 300
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"?|[\[\]{},:]')


class Subject:
    """The product, as the measurement drives it."""

    def __init__(self, tokenizer):
        from app.engine.grammar_matcher import MatcherVocabulary
        from app.grammar.compiler import LIMITS
        from app.sandbox import Sandbox
        from benchmarks.timed_builder import TimedBuilder
        from parsers import Vocabulary, get_family

        vocabulary = Vocabulary.from_tokenizer(tokenizer)
        self._tokens, self._stops = MatcherVocabulary(vocabulary), [tokenizer.eos_token_id]
        self._sandbox = Sandbox(TimedBuilder, [get_family("plain")], vocabulary, limits=LIMITS)
        self._run = asyncio.Runner().run

    def compile(self, schema):
        """The seconds that it took and the keywords that were relaxed. Raises if the schema is refused."""
        from app.grammar import Format

        self._format = Format("json_schema", schema)
        self._constraint, seconds = self._call("timed_build", self._format)
        started = thread_time()
        self.start()
        return seconds + thread_time() - started, self._constraint.relaxed

    def start(self):
        from app.engine.grammar_matcher import Matcher

        self._matcher = Matcher(self._tokens, self._constraint.grammar, self._stops)

    def mask(self):
        return self._matcher.mask()

    def advance(self, token):
        return self._matcher.advance([token])

    def marks(self, text):
        return self._constraint.validates_answer and bool(self._call("answer_error", self._format, text))

    def _call(self, method, *arguments):
        return self._run(self._sandbox.call(method, *arguments))


def first_refused(subject, tokens, mask_times):
    """The place of the first token that the grammar refuses, if any."""
    subject.start()
    for at, token in enumerate(tokens):
        if mask_times is not None and at < MAX_TIMED_TOKENS:
            started = thread_time()
            mask = subject.mask()
            mask_times.append(thread_time() - started)
            if not mask[token // 32] >> token % 32 & 1:
                return at
        if not subject.advance(token):
            return at
    return None


def is_about_keys(written):
    """Whether the last character, which was refused, is in a key, or where one must or can't come."""
    open_brackets, previous, last = [], "", ""
    for found in _JSON_TOKEN.finditer(written[:-1] + written[-1].strip("[{}]")):
        previous, last = last, found
        if found[0] in "[{":
            open_brackets.append(found[0])
        elif found[0] in "]}":
            open_brackets.pop()
    if open_brackets[-1:] != ["{"]:
        return False
    return written[-1] == "}" or last[0] == "," or (last[0][0] == '"' and previous[0] in "{,")


def try_instance(subject, tokenizer, schema, test, mask_times):
    """The outcome, and the text up to where it was refused."""
    text = json.dumps(test["data"], ensure_ascii=False)
    tokens = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    at = first_refused(subject, [*tokens, tokenizer.eos_token_id], mask_times)
    if not test["valid"]:
        if at is not None:
            return "invalid, forbidden", ""
        return "invalid, marked" if subject.marks(text) else "INVALID, UNMARKED", text
    if at is None:
        return "VALID, MARKED" if subject.marks(text) else "valid, allowed", text
    written = tokenizer.decode(tokens[:at])
    for character in tokenizer.decode(tokens[at : at + 1]):
        written += character
        if not all(map(subject.advance, tokenizer.encode(character, add_special_tokens=False))):
            break
    if is_about_keys(written):
        return "valid, forbidden by key order or an undeclared key", ""
    if len(written) == 1 and not {"type", "enum", "const"} & set(schema):
        return "valid, forbidden by the type that the keywords imply", ""
    return "VALID, FORBIDDEN", written


def measure(subject, tokenizer, lines, verbose):
    outcomes, relaxed, compile_times, mask_times = Counter(), Counter(), {}, {}
    for line in lines:
        try:
            compile_times[line["id"]], keywords = subject.compile(line["schema"])
        except Exception as error:
            if verbose:
                print("REFUSED", line["id"], repr(error)[:300])
            continue
        relaxed.update(keywords)
        timed = next((test for test in line["tests"] if test["valid"]), None)
        for test in line["tests"]:
            times = mask_times.setdefault(line["id"], []) if test is timed else None
            outcome, text = try_instance(subject, tokenizer, line["schema"], test, times)
            outcomes[outcome] += 1
            if verbose and outcome.isupper():
                print(outcome, line["id"], repr(text[-120:]))
    print(f"served {len(compile_times)} of {len(lines)} ({len(compile_times) / len(lines):.1%})")
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:6} {outcome}")
    print("relaxed:", dict(relaxed.most_common()))
    print("compile", spread(list(compile_times.values())))
    print("mask   ", spread([seconds for times in mask_times.values() for seconds in times]))
    return compile_times, mask_times


def spread(seconds):
    p50, p90, p99, peak = np.percentile(seconds, [50, 90, 99, 100]) * 1000
    return (
        f"ms: mean {np.mean(seconds) * 1000:.3f}, p50 {p50:.3f}, p90 {p90:.3f}, p99 {p99:.3f}, max {peak:.1f}"
    )


def main(subject=Subject):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample")
    parser.add_argument("--verbose", action="store_true", help="print each refusal and each wrong outcome")
    arguments = parser.parse_args()
    with gzip.open(arguments.sample, "rt") as file:
        lines = [json.loads(line) for line in file]
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM3)
    return measure(subject(tokenizer), tokenizer, lines, arguments.verbose)


if __name__ == "__main__":
    main()
