"""The requests that every run gets. Those with a `text` must write it, and all must equal the plain run."""

from dataclasses import dataclass, field

from app.grammar import Format
from app.processors import Arguments, batched, per_request
from tests.gpu.worker.toy_model import VOCAB_SIZE, encode

SPECS = [f"{name}={__name__}:{name}" for name in ("echo", "count")]


@per_request(Arguments)
def echo(row):
    """Writes the prompt backwards, up to its first repeated token, where it raises."""
    token = row.prompt_ids[-1 - len(row.output_ids)]
    if token in row.output_ids:
        raise LookupError
    row.logits[token] = 1000


@batched(Arguments)
def count(batch):
    """Writes digits, each the sum of the last two tokens and the length so far."""
    digits = (batch.last_tokens(2).sum(dim=1) + batch.output_lengths) % 10
    batch.logits.scatter_(1, _ZERO + digits[:, None], 1000)


_ZERO = ord("0") - ord("!")  # The toy tokenizer begins with "!".


@dataclass
class Case:
    prompt: str
    text: str | None = None
    max_tokens: int = 12
    family: str = "hermes"
    budget: int | None = None
    answer_at: int | None = None
    # Whether it is watched for loops, of which `engine.py` makes the shortest 12 tokens long.
    watched: bool = False
    format: Format | None = None
    sampling: dict = field(default_factory=dict)
    # `length`, `stop`, or `failed` for a processor's failure.
    ending: str = "length"


def _choosing(name, **args):
    return {"logits_processors": [{"name": name, "args": args}]}


def _listing(*tokens):
    return {"logprobs": len(tokens), "logprob_token_ids": list(tokens)}


CASES = {
    "budget": Case(
        "A long prompt, in chunks?", "<think>abcd\n</think>ABCDE", budget=5, sampling={"logprobs": 2}
    ),
    "zero_budget": Case("Quick<think>", "</think>ABC", max_tokens=4, budget=0, sampling={"logprobs": 20}),
    "grammar": Case(
        "As JSON?",
        '<think>ab\n</think>\n{"a":"XY"}<eos>',
        max_tokens=20,
        budget=3,
        format=Format("json_schema", {"const": {"a": "XY"}}, compact=True),
        ending="stop",
    ),
    "loop": Case(
        "Stuck?",
        "<think>" + "a" * 12 + "\n</think>AB<eos>",
        max_tokens=20,
        watched=True,
        format=Format("regex", "AB"),
        sampling={"logit_bias": {encode("a")[0]: 9}, "logprobs": 1},
        ending="stop",
    ),
    "listed": Case("Labels<think>", "abcdef", max_tokens=6, sampling=_listing(287, 0, *encode("ca"))),
    "per_request": Case("sgnidaerps", "spreading", sampling=_choosing("echo"), ending="failed"),
    "batched": Case("Count: 12", "3610501874", max_tokens=10, sampling={**_choosing("count"), "logprobs": 1}),
    "ngram": Case(
        "Loops<think>",
        "abcdefgaa[aka}",
        max_tokens=14,
        sampling=_choosing("no_repeat_ngram", size=2, window=16),
    ),
}

# These are for the slow tests.
MORE_CASES = {
    "reserve": Case("In time?", "<think>abcde\n</think>ABCD", answer_at=8),
    "spelled_closer": Case(
        "Spelled<seed:think>", "abc\n</seed:think>ab", max_tokens=19, family="seed_oss", budget=4
    ),
    "longer_loop": Case("Round?", "<think>" + "abcdefg" * 4 + "\n</think>ABC", max_tokens=34, watched=True),
    "loop_within_budget": Case(
        "Spelled<seed:think>",
        "abcdefg" * 4 + "\n</seed:think>ab",
        max_tokens=44,
        family="seed_oss",
        budget=35,
        watched=True,
    ),
    "loop_in_answer": Case("On<think>", "a\n</think>" + "ABCDE" * 6, max_tokens=33, budget=2, watched=True),
    "closed_early": Case("Done<think>", max_tokens=8, budget=4, sampling={"logit_bias": {258: 30}}),
    "regex": Case(
        "Letters?",
        "<think>a\n</think>ABC-deed<eos>",
        max_tokens=16,
        budget=2,
        format=Format("regex", "[A-C]{3}-[b-e]{4}"),
        ending="stop",
    ),
    "all_at_once": Case(
        "Everything<think>",
        "abcdefga\n</think>ABCDEAAC",
        max_tokens=18,
        budget=9,
        format=Format("regex", "[A-E]{20}"),
        sampling={**_choosing("no_repeat_ngram", size=2, window=16), "logprobs": 3},
    ),
    "penalties": Case(
        "No repeats<think>",
        max_tokens=14,
        sampling={"frequency_penalty": 2, "repetition_penalty": 2, "bad_words": ["de"], "logprobs": 0},
    ),
    "many_listed": Case("Labels<think>", "abcdefga", max_tokens=8, sampling=_listing(*range(287, 31, -1))),
    "all_tokens": Case("Labels<think>", "abcdefga", max_tokens=8, sampling={"logprobs": VOCAB_SIZE}),
    "scored": Case("Score this prompt, in chunks?", max_tokens=4, sampling={"prompt_logprobs": 1}),
    "seeded": Case("Dice<think>", budget=6, sampling={"temperature": 1.5, "seed": 7, "top_k": 0}),
}
