"""TRL's clients generate and update the weights, with Gloo in NCCL's place."""

import json
import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.gpu.serving import tiny_models
from tests.gpu.serving.harness import serve, workers_of
from tests.support.chat import COMPLETIONS
from tests.support.client import wait_until
from tests.support.pictures import chat_image, text, user, written
from tests.support.server import Server, environment
from tests.support.templates import SMOLLM2
from tests.support.tokens import ids_of

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).with_name("scripts")
NCCL = ("--weight-transfer-config", '{"backend": "nccl"}')


@pytest.fixture
def train(installed, run, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    variables = {"PYTHONPATH": str(Path(__file__).parents[3]), "OMP_NUM_THREADS": "1"}
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}

    def train(server, *arguments, script="with_trl.py"):
        python = installed("trl") / "python"
        output = run(python, SCRIPTS / script, server.url, *map(str, arguments), **variables)
        print(output)
        return json.loads(output.splitlines()[-1])

    return train


def assert_served(distances, served, other):
    assert distances[served] < 1e-3
    assert distances[other] > 0.05


def assert_stale_after_killing(server, victim):
    endless = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=endless) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if line.startswith("data"))
        victim.kill()
        assert "weights_stale" in [line for line in lines if "{" in line][-1]
    wait_until(lambda: server.http.get("/v1/models").is_success, 300)
    for _ in range(8):  # Each has a connection of its own, and so may reach either front-end.
        refused = server.http.post(COMPLETIONS, json={"prompt": "a"}, headers={"connection": "close"})
        assert refused.json()["error"]["code"] == "weights_stale"
    assert not server.is_ready()
    assert server.metric("prefrontal_weights_stale") == 1
    assert "a new one lacks the update" in server.log


def test_on_real_weights_and_two_front_ends(train):
    with Server.smollm2(*NCCL, "--api-server-count", 2) as server:
        wait_until(lambda: "Starting the engine" in server.log, 300)
        loading = [each for each in server.descendants() if os.getpgid(each.pid) != os.getpgid(0)]
        for process in loading:
            process.suspend()
        folder = snapshot_download(SMOLLM2, local_files_only=True, allow_patterns="config.json")
        results = train(server, folder, "sync", "executor", *(each.pid for each in loading))
        assert results["waited"] > 19
        assert_served(results["before"], "old", "new")
        assert_served(results["after"], "new", "old")

        assert_stale_after_killing(server, *server.engines())
        assert_served(train(server, folder, "async", "executor")["after"], "new", "old")
        assert server.is_ready()


def test_on_two_of_vllms_workers(train, tmp_path):
    tiny_models.dense(tmp_path)
    with serve(tmp_path, *NCCL, "--tensor-parallel-size", 2) as server:
        results = train(server, tmp_path, "sync", "workers")
        assert_served(results["before"], "old", "new")
        assert_served(results["after"], "new", "old")

        assert_stale_after_killing(server, workers_of(server)[0])
        assert_served(train(server, tmp_path, "async", "workers")["after"], "new", "old")


@pytest.mark.parametrize(
    ("top_k", "more"), [(0, ("--data-parallel-size", 2)), (8, ("--return-sampling-mask",))]
)
def test_the_grpo_trainer_leaves_the_server_with_its_weights(train, tmp_path, top_k, more):
    """With `top_k`, the trainer normalizes its own logprobs over the server's sampling masks."""
    tiny_models.dense(tmp_path / "model")
    flags = ("--device", "cpu", "--logprobs-mode", "processed_logprobs", *more)
    with Server(tmp_path / "model", *NCCL, *flags, env=environment(OMP_NUM_THREADS="1")) as server:
        results = train(server, tmp_path / "model", top_k, script="with_grpo.py")
    # The trainer compares each sampled token's logprob with its own, at each step.
    assert len(results["differences"]) == 3
    assert max(results["differences"]) < 1e-3
    assert results["moved"] > 0.05


def test_an_image_gets_what_chat_gets(train, project):
    """TRL needs one run of image tokens for each image, so there are no tiles."""
    image = project / "image.png"
    image.write_bytes(written("RIVER"))
    options = '{"do_image_splitting": false, "size": {"longest_edge": 512}}'
    with Server.smolvlm("--mm-processor-kwargs", options) as server:
        messages = [user(text("What word is written here?"), chat_image(image.read_bytes()))]
        fields = {"temperature": 0, "max_tokens": 8, "logprobs": True, "return_token_ids": True}
        chat = server.wait_ready().chat(messages, **fields, cache_salt="chat")
        arguments = image, *ids_of(server, "<image>"), json.dumps(chat["prompt_token_ids"])
        output = train(server, *arguments, script="with_trl_images.py")
    (choice,) = chat["choices"]
    assert output["completion_ids"] == [choice["token_ids"]]
    expected = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert [top for (top,) in output["logprobs"][0]] == pytest.approx(expected, abs=1e-4)
