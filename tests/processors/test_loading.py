import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from app.processors import Arguments, Batch, Row, load_processors, per_request

PAGE = Path(__file__).parents[2] / "docs" / "processors.md"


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
