import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from app.processors import (
    Arguments,
    Batch,
    NoRepeatArguments,
    Row,
    load_processors,
    no_repeat_ngram,
    per_request,
)

PAGE = Path(__file__).parents[1] / "docs" / "processors.md"
VOCABULARY = 4


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("tests.support.processors:say", "expected NAME=module:object"),
        ("say=tests.support.processors", "expected NAME=module:object"),
        ("say=no_such_module:say", "No module named 'no_such_module'"),
        ("say=tests.support.processors:sing", "no attribute 'sing'"),
        ("say=json:loads", "decorate it"),
        ("no_repeat_ngram=tests.support.processors:say", "is taken"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(spec, message):
    with pytest.raises(ValueError, match=message):
        load_processors([spec])


def test_the_documented_examples_load_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "documented.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S))
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    _, begin, stutter = load_processors(
        ["begin=documented:begin_with", "stutter=documented:no_stutter"]
    ).values()
    logits = torch.zeros(1, 3)
    args = begin.arguments(token_ids=[0, 2])
    begin(Row(request_id="", args=args, seed=0, logits=logits[0], prompt_ids=(1,), output_ids=(0,)))
    assert logits.tolist() == [[0, 0, torch.inf]]
    history = {"output_lengths": torch.tensor([1]), "last_tokens": lambda count: torch.tensor([[1]])}
    stutter(Batch(request_ids=[""], args=[stutter.arguments(penalty=2)], seeds=[0], logits=logits, **history))
    assert logits.tolist() == [[0, -2, torch.inf]]


def test_returning_new_logits_is_an_error_and_not_ignored():
    row = Row(request_id="", args=Arguments(), seed=0, logits=torch.ones(2), prompt_ids=(), output_ids=())
    per_request(Arguments)(lambda row: row.logits.mul_(2))(row)
    with pytest.raises(TypeError, match="in place"):
        per_request(Arguments)(lambda row: row.logits * 2)(row)


@pytest.mark.slow
def test_the_tensor_code_needs_no_vllm():
    modules = "app.processors, app.engine.plugins.logits.reasoning_tracker"
    code = f"import sys, {modules}; assert 'vllm' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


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
