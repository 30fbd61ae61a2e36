import random

import torch

from app.processors import Batch, NoRepeatArguments, no_repeat_ngram

VOCABULARY = 4


def process(logits, prompts, outputs, args):
    def last_tokens(count):
        rows = [
            ([-1] * count + prompt + output)[-count:] for prompt, output in zip(prompts, outputs, strict=True)
        ]
        return torch.tensor(rows, device=logits.device)

    lengths = torch.tensor([len(output) for output in outputs], device=logits.device)
    no_repeat_ngram(
        Batch(
            request_ids=[],
            seeds=[],
            args=args,
            logits=logits,
            output_lengths=lengths,
            last_tokens=last_tokens,
        )
    )
    return logits


def repeats(output, args):
    recent = output[-args.window :]
    ngrams = [recent[i : i + args.size] for i in range(len(recent) - args.size + 1)]
    return {ngram[-1] for ngram in ngrams if ngram[:-1] == recent[1 - args.size :]}


def test_it_bans_exactly_the_repeats_within_each_rows_window():
    rng = random.Random(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for _ in range(200):
        prompts, outputs = ([rng.choices(range(3), k=rng.randrange(30)) for _ in range(5)] for _ in range(2))
        args = [
            NoRepeatArguments(size=size, window=size + rng.randrange(20))
            for size in rng.choices([2, 3, 5], k=5)
        ]
        logits = process(torch.ones(5, VOCABULARY, device=device), prompts, outputs, args)
        for row, output, own in zip(logits.tolist(), outputs, args, strict=True):
            assert row == [-torch.inf if token in repeats(output, own) else 1 for token in range(VOCABULARY)]


def test_the_only_token_left_is_never_banned():
    logits = torch.tensor([[-torch.inf, 2.0, -torch.inf, -torch.inf]])
    assert process(logits.clone(), [[]], [[1, 1]], [NoRepeatArguments(size=2)]).equal(logits)
