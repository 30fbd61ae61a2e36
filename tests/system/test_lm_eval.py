"""lm-eval scores a task through the server as it does through transformers."""

import json
import subprocess

import pytest

from tests.support.binaries import install
from tests.support.server import environment
from tests.support.templates import SMOLLM2

pytestmark = pytest.mark.slow

# Model-written questions.
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a fish"], 0),
    ("Water freezes when it gets very", ["hot", "cold", "loud"], 1),
    ("A ship is tied up in a", ["forest", "sentence", "harbour"], 2),
    ("Two plus two equals", ["four", "nine", "seventeen"], 0),
    ("Der Himmel ist", ["grün", "blau 🦜", "laut"], 1),
    ("The tide is caused mostly by the", ["wind", "whales", "moon"], 2),
]
TASK = {
    "task": "local",
    "dataset_path": "json",
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "text",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}],
}


def test_local_completions_agrees_with_transformers(smollm2, tmp_path):
    install(tmp_path / "env", "lm-eval[api]", beside_project=True)
    python = install(tmp_path / "env", "--no-deps", "accelerate", "peft")
    rows = [json.dumps({"text": text, "choices": choices, "answer": at}) for text, choices, at in QUESTIONS]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    data = {"dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}}}
    (tmp_path / "local.yaml").write_text(json.dumps(TASK | data))

    def score(model, arguments):
        command = [python, "-m", "lm_eval", "--model", model, "--model_args", arguments, "--device", "cpu"]
        command += ["--tasks", "local", "--include_path", tmp_path, "--batch_size", "4"]
        command += ["--log_samples", "--output_path", tmp_path / model]
        env = environment(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(tmp_path / "cache"))
        subprocess.run(command, check=True, env=env, timeout=900)
        (samples,) = (tmp_path / model).rglob("samples_*.jsonl")
        records = [json.loads(line) for line in samples.read_text().splitlines()]
        answers = [answer for record in records for answer in record["filtered_resps"]]
        return (
            [float(each[0]) for each in answers],
            [each[1] for each in answers],
            [r["acc"] for r in records],
        )

    served = score("local-completions", f"model={SMOLLM2},base_url={smollm2.url}/v1/completions")
    direct = score("hf", f"pretrained={SMOLLM2},dtype=float32")
    print("largest difference:", max(abs(a - b) for a, b in zip(served[0], direct[0], strict=True)))
    assert served[0] == pytest.approx(direct[0], abs=1e-3)
    assert served[1:] == direct[1:]
