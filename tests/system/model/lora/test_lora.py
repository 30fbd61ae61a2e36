"""Adapters on the real weights of SmolLM2, against peft."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.adapters import write_adapter
from tests.support.binaries import install
from tests.support.client import wait_until
from tests.support.server import Server, environment
from tests.support.templates import SMOLLM2

pytestmark = pytest.mark.slow

TOKENS = 32
PROMPT = [*range(500, 540), 504, 2778, 282, 4649, 314]
SHAPES = {"self_attn.q_proj": (576, 576), "self_attn.v_proj": (192, 576), "mlp.down_proj": (576, 1536)}
LAYERS = {f"model.layers.{layer}.{name}": shape for layer in range(30) for name, shape in SHAPES.items()}
CONFIGS = {"one": {}, "two": {"r": 8, "use_rslora": True, "alpha_pattern": {"v_proj": 2}}, "three": {"r": 2}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: write_adapter(root / name, LAYERS, seed, task_type="CAUSAL_LM", **config)
        for seed, (name, config) in enumerate(CONFIGS.items())
    }


@pytest.fixture(scope="module")
def expected(folders, tmp_path_factory):
    python = install(tmp_path_factory.mktemp("peft"), "--no-deps", "peft", "accelerate", beside_project=True)
    script = Path(__file__).with_name("peft_reference.py")
    command = [python, script, SMOLLM2, json.dumps(PROMPT), str(TOKENS), *folders.values()]
    results = json.loads(subprocess.check_output(command, env=environment(OMP_NUM_THREADS="1")))
    assert len(set(map(tuple, results))) == len(results), "each adapter must change the output"
    return dict(zip([SMOLLM2, *folders], results, strict=True))


@pytest.fixture(scope="module")
def server(folders, expected):
    flags = [
        *("--device", "cpu", "--max-model-len", 256, "--enable-lora", "--max-loras", 2),
        *("--lora-modules", *(f"{name}={folder}" for name, folder in folders.items())),
    ]
    switches = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with Server(SMOLLM2, *flags, env=environment(OMP_NUM_THREADS="1", **switches)) as server:
        yield server.wait_ready()


def greedy(server, name):
    limits = {"max_tokens": TOKENS, "min_tokens": TOKENS, "temperature": 0, "return_token_ids": True}
    return server.post("/v1/completions", model=name, prompt=PROMPT, **limits)["choices"][0]["token_ids"]


def test_two_adapters_and_the_base_in_one_batch_give_pefts_tokens(server, expected):
    names = [SMOLLM2, "one", "two"]
    with ThreadPoolExecutor() as pool:
        server.post("/pause?mode=keep")
        replies = [pool.submit(greedy, server, name) for name in names]
        wait_until(lambda: server.metric("prefrontal_open_sequences") == 3)
        server.post("/resume")
        wait_until(lambda: server.metric("vllm:num_requests_running") == 3)
        assert [reply.result() for reply in replies] == [expected[name] for name in names]


def test_new_weights_under_an_old_name_miss_the_prefix_cache(server, folders, expected):
    for source in ("one", "two"):
        body = {"lora_name": "moving", "lora_path": folders[source], "load_inplace": True}
        server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
        assert greedy(server, "moving") == expected[source]


@pytest.mark.parametrize(
    "layers", [{"model.layers.0.self_attn.q_proj": (8, 8)}, {"model.other": (8, 8)}, None]
)
def test_an_adapter_that_only_the_worker_finds_bad_fails_one_call(server, tmp_path, layers):
    folder = write_adapter(tmp_path / "bad", layers)
    if layers is None:
        Path(folder, "adapter_model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    refused = server.http.post("/v1/load_lora_adapter", json={"lora_name": "bad", "lora_path": folder})
    assert refused.json()["error"]["code"] == "invalid_adapter"
    assert server.metric("prefrontal_engine_restarts_total") == 0


def test_adapters_outlive_their_files_eviction_and_the_engine(server, folders, expected):
    for folder in folders.values():
        shutil.rmtree(folder)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(greedy, server, "one")
        wait_until(lambda: server.metric("vllm:lora_requests_info", running_lora_adapters="one"))
        server.engines()[0].kill()
        assert reply.result() == expected["one"]
    assert server.metric("prefrontal_resumed_requests_total") == 1
    assert {name: greedy(server, name) for name in expected} == expected
