"""The programs with which operators measure a server run clean, under a key, on the replay engine."""

import json
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support.server import Server
from tests.support.templates import SMOLLM3

pytestmark = pytest.mark.slow

KEY = "sk-load"
REQUESTS, OUTPUT_TOKENS = 12, 16


@pytest.fixture(scope="module")
def server():
    with Server.replay("--api-key", KEY, key=KEY) as server:
        yield server.wait_ready()


@pytest.fixture(scope="module")
def tokenizer():
    return snapshot_download(SMOLLM3, allow_patterns=["*.json", "*.jinja"])


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_guidellm(server, tokenizer, installed, run, project, route):
    backend = {"kind": "openai_http", "target": server.url, "api_key": KEY, "request_format": route}
    run(
        *(installed("guidellm") / "guidellm", "run", "--backend", json.dumps(backend)),
        *("--tokenizer", f"kind=huggingface_auto,model={tokenizer}"),
        *("--profile", "kind=concurrent,streams=4", "--constraint", f"kind=max_requests,count={REQUESTS}"),
        *("--data", f"kind=synthetic_text,prompt_tokens=64,output_tokens={OUTPUT_TOKENS}"),
        *("--output", "kind=json,path=report.json"),
    )
    (benchmark,) = json.loads((project / "report.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"], totals["incomplete"]) == (REQUESTS, 0, 0)
    assert benchmark["metrics"]["output_token_count"]["successful"]["mean"] == OUTPUT_TOKENS


@pytest.mark.parametrize(
    ("backend", "route"), [("openai-chat", "/v1/chat/completions"), ("openai", "/v1/completions")]
)
def test_vllm_bench_serve(server, tokenizer, run, project, backend, route):
    run(
        *(Path(sys.executable).with_name("vllm"), "bench", "serve", "--base-url", server.url),
        *("--backend", backend, "--endpoint", route, "--model", SMOLLM3, "--tokenizer", tokenizer),
        *("--dataset-name", "random", "--random-input-len", "64", "--random-output-len", str(OUTPUT_TOKENS)),
        *(
            "--num-prompts",
            str(REQUESTS),
            "--ignore-eos",
            "--save-result",
            "--result-filename",
            "report.json",
        ),
        OPENAI_API_KEY=KEY,
    )
    report = json.loads((project / "report.json").read_text())
    assert (report["completed"], report["total_output_tokens"]) == (REQUESTS, REQUESTS * OUTPUT_TOKENS)
