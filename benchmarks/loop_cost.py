"""What watching for loops costs: `python -m benchmarks.loop_cost FILE...`.

1,024 sequences write the text of the files, into vLLM's own `Request` objects. Workers do nothing for a
sequence that has not looped, so the scheduler's `LoopWatch` is all that a step pays. Only that is timed, but
each step's tokens are added to all the requests in between, which cools the processor's caches.
Exits with 1 if a step without drafts takes more than 100 us on average.
"""

import argparse
import sys
import time
from array import array
from pathlib import Path
from statistics import mean, quantiles

import msgspec
from transformers import AutoTokenizer
from vllm.sampling_params import RepetitionDetectionParams, SamplingParams
from vllm.v1.core.sched.utils import check_sequence_repetition
from vllm.v1.request import Request

from app.engine.constraints import limit_thinking
from app.engine.plugins.loop_watch import LoopWatch
from app.engine.sampling_options import MAX_PATTERN_SIZE, MAX_REPETITION_TOKENS
from app.engine.token_cycles import LOOP_NOTICE, ends_in_repetition
from app.generation.served_model import ThinkingLimits
from parsers import Start, Vocabulary, get_family
from tests.support.templates import SMOLLM3

SEQUENCES, LENGTH = 1024, 5000
MAX_STEP_US = 100
# A name, the drafts of a step, and the tokens that it adds to each sequence.
LOADS = [("without drafts", 0, 1), ("3 drafts, 1 accepted", 3, 2), ("3 drafts, all accepted", 3, 4)]
NEARLY_LOOPING = [token for row in range(100) for token in [row] + [1000] * 490]


def microseconds(work, *arguments):
    started = time.thread_time_ns()
    work(*arguments)
    return (time.thread_time_ns() - started) / 1000


def new_request(number, limit):
    params = SamplingParams(max_tokens=2 * LENGTH)
    limit_thinking(params, limit)
    return Request(str(number), [0], params, None)


def step_times(tokens, limit, vocabulary, drafts, per_step):
    """The watch's time for each request as it arrives, and in each step but the first tenth."""
    watch, requests = LoopWatch(vocabulary, drafts), [new_request(at, limit) for at in range(SEQUENCES)]
    arrivals = [microseconds(watch.add, request) for request in requests]
    starts = [at * (len(tokens) - LENGTH) // SEQUENCES for at in range(SEQUENCES)]
    steps = []
    for length in range(0, LENGTH, per_step):
        for request, start in zip(requests, starts, strict=True):
            request.append_output_token_ids(tokens[start + length : start + length + per_step])
        steps.append(microseconds(watch.after_step))
    return arrivals, steps[len(steps) // 10 :]


def repetition_times(tokens):
    """For a token of one sequence with `repetition_detection`: our check's time, and that of vLLM's."""
    count = MAX_REPETITION_TOKENS // MAX_PATTERN_SIZE
    # Every size matches for as long as it can without the check coming true.
    costliest = [1] * (MAX_REPETITION_TOKENS - MAX_PATTERN_SIZE // 2 * count) + [2]
    costliest += [1] * (MAX_REPETITION_TOKENS - len(costliest))
    cases = {
        "patterns of up to 20 tokens": (tokens[:LENGTH], RepetitionDetectionParams(20, 0, 4)),
        "at the limits": (tokens[:10_000], RepetitionDetectionParams(MAX_PATTERN_SIZE, 0, count)),
        "at the limits, nearly repeating": (
            costliest,
            RepetitionDetectionParams(MAX_PATTERN_SIZE, MAX_PATTERN_SIZE // 2, count),
        ),
    }
    for name, (output, params) in cases.items():
        request = Request("", [0], SamplingParams(), None)
        request.append_output_token_ids(output)
        checks = (ends_in_repetition, check_sequence_repetition)
        runs = [[microseconds(check, request.output_token_ids, params) for _ in range(9)] for check in checks]
        yield name, *map(min, runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM3)
    texts = [path.read_text(errors="replace") for path in parser.parse_args().files]
    tokens = [token for ids in tokenizer(texts, verbose=False).input_ids for token in ids]
    if len(tokens) < 2 * LENGTH:
        parser.error(f"The files have {len(tokens)} tokens, and need {2 * LENGTH}.")
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    limits = ThinkingLimits(vocabulary, tokenizer.encode)
    limit = limits.limit(
        get_family("hermes"), Start.OPEN, has_tools=True, budget=None, answer_at=None, loop_delay=LOOP_NOTICE
    )

    means = []
    for name, drafts, per_step in LOADS:
        arrivals, steps = step_times(tokens, limit, vocabulary, drafts, per_step)
        means.append(mean(steps))
        print(f"{'a step, ' + name:56}{means[-1]:10.1f} us, {quantiles(steps, n=100)[-1]:.1f} at p99")
    _, steps = step_times(NEARLY_LOOPING, limit, vocabulary, 0, 1)
    print(f"{'a step, with every sequence nearly in a loop':56}{mean(steps):10.1f} us")
    print(f"{'a request, in the scheduler':56}{mean(arrivals):10.1f} us")
    sent = min(microseconds(limit_thinking, SamplingParams(), limit) for _ in range(99))
    print(f"{'a request, in the front-end':56}{sent:10.1f} us")
    print(f"{'a request with tools, on the wire':56}{len(msgspec.msgpack.encode(limit.watched)):10} bytes")
    output = array("i", tokens[:LENGTH])
    marking = min(microseconds(limit.watched.was_closed, output, vocabulary) for _ in range(9))
    print(f"{'a finished choice, in the front-end':56}{marking / LENGTH * 1000:10.1f} us for 1,000 tokens")
    for name, ours, original in repetition_times(tokens):
        print(f"{'repetition_detection, ' + name:56}{ours:10.1f} us a token, and vLLM's {original:.1f}")
    return means[0] > MAX_STEP_US


if __name__ == "__main__":
    sys.exit(main())
