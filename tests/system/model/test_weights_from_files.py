"""Updates that need no connection to a trainer, on the CPU executor and on vLLM's own worker."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch
from safetensors.torch import save_file
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.sparse_disk_engine import (
    SparseDiskTrainerInitInfo,
    SparseDiskTrainerWeightTransferEngine,
)
from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseWeightPatch

from tests.gpu.serving import tiny_models
from tests.gpu.serving.harness import (
    GENERATING,
    TOLERANCE,
    ask,
    assert_greedy,
    logprobs_of,
    prompt_for,
    serve,
)
from tests.gpu.serving.test_hybrid_model import about_image
from tests.support.chat import user
from tests.support.client import wait_until
from tests.support.server import Server, environment

pytestmark = pytest.mark.slow

QUESTION = [user("When is high tide, and when is it low again?")]
FLAGS = ("--weight-transfer-config", '{"backend": "sparse_disk"}', "--answer-reserve", 0)
CHANGED = "model.layers.0.self_attn.v_proj.weight"


@contextmanager
def on_the_executor(folder, *flags):
    with Server(folder, "--device", "cpu", *flags, env=environment(OMP_NUM_THREADS="1")) as server:
        yield server.wait_ready()


def changed(model, factor):
    other = deepcopy(model)
    other.get_parameter(CHANGED).mul_(factor)
    return other


def assert_serves(server, model, name=None):
    assert_greedy(ask(server, QUESTION, model=name), model, prompt_for(QUESTION))


def reload(server, folder=None):
    body = {"method": "reload_weights", "kwargs": {"weights_path": folder and str(folder)}}
    return server.http.post("/collective_rpc", json=body)


@pytest.fixture(autouse=True)
def dev_mode(monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.mark.parametrize("serving", [on_the_executor, serve])
def test_vllms_own_trainer_sends_patches_and_a_folder_is_reloaded(serving, tmp_path):
    first = tiny_models.dense(tmp_path / "first")
    second, third = changed(first, -1), changed(first, 3)
    with serving(tmp_path / "first", *FLAGS) as server:
        assert_serves(server, first)
        baseline = server.post("/weight_checker", action="checksum")["checksums"]

        trainer = SparseDiskTrainerWeightTransferEngine.trainer_init(
            SparseDiskTrainerInitInfo(str(tmp_path), rank=0), client=HTTPVLLMWeightSyncClient(server.url)
        )
        values = second.get_parameter(CHANGED)
        indices, shape = torch.arange(values.numel()), tuple(values.shape)
        trainer.publish(
            [SparseWeightPatch(name=CHANGED, full_shape=shape, indices=indices, values=values.flatten())]
        )
        trainer.send_weights()
        assert_serves(server, second)
        assert len(server.post("/weight_checker", action="compare", baseline=baseline)["mismatches"]) == 1
        server.post("/start_weight_update")
        for version in (0, 2):
            refused = server.http.post("/update_weights", json={"update_info": {"version": version}})
            assert (refused.status_code, refused.json()["error"]["param"]) == (400, "update_info.version")

        server.post("/weight_checker", action="reset")
        assert not server.is_ready()
        trainer.send_weights()
        assert_serves(server, second)

        for name, tensors, code in [
            ("misshapen", {CHANGED: torch.zeros(3)}, None),
            ("partial", {CHANGED: values}, "weight_update_failed"),
        ]:
            (tmp_path / name).mkdir()
            save_file(tensors, tmp_path / name / "model.safetensors")
            assert reload(server, tmp_path / name).json()["error"]["code"] == code
            assert server.is_ready() == (code is None)
        third.save_pretrained(tmp_path / "third")
        assert reload(server, tmp_path / "third").is_success
        assert_serves(server, third)


def test_an_adapter_outlasts_level_2_and_stands_on_the_new_weights(tmp_path):
    first = tiny_models.dense(tmp_path / "first")
    second = changed(first, -1)
    second.save_pretrained(tmp_path / "second")
    layers = ["model.layers.0.self_attn.v_proj"]
    adapted = [
        tiny_models.adapted(each, tmp_path / f"lora{at}", layers) for at, each in enumerate((first, second))
    ]
    flags = ("--enable-lora", "--lora-modules", f"tuned={tmp_path / 'lora0'}", "--answer-reserve", 0)
    with on_the_executor(tmp_path / "first", *flags) as server:
        assert_serves(server, adapted[0], "tuned")
        for folder, model, with_adapter in [
            (None, first, adapted[0]),
            (tmp_path / "second", second, adapted[1]),
        ]:
            server.post("/sleep?level=2")
            server.post("/wake_up?tags=weights")
            assert reload(server, folder).is_success
            server.post("/wake_up?tags=kv_cache")
            assert_serves(server, model)
            assert_serves(server, with_adapter, "tuned")


def test_a_reply_in_flight_and_a_known_image_are_computed_again(tmp_path):
    first = tiny_models.hybrid(tmp_path / "first")
    second = deepcopy(first)
    second.model.visual.merger.linear_fc2.weight.mul_(-4)
    second.save_pretrained(tmp_path / "second")
    messages, inputs = about_image("tide")
    serving = serve(tmp_path / "first", *GENERATING, "-tp", 2, VLLM_WORKER_MULTIPROC_METHOD="spawn")
    with serving as server, ThreadPoolExecutor() as pool:
        assert_greedy(ask(server, messages), first, inputs)
        goal = server.metric("vllm:generation_tokens_total") + 2
        running = pool.submit(ask, server, messages, max_tokens=24, ignore_eos=True)
        wait_until(lambda: server.metric("vllm:generation_tokens_total") >= goal, 300)
        assert reload(server, tmp_path / "second").is_success
        assert server.http.post("/reset_encoder_cache").is_success
        assert server.http.post("/reset_mm_cache").is_success
        tokens, entries = running.result()["token_ids"], running.result()["logprobs"]["content"]
        for model, at in ((first, 0), (second, -1)):
            expected = logprobs_of(model, inputs, tokens)[-len(tokens) :][at, tokens[at]].item()
            assert entries[at]["logprob"] == pytest.approx(expected, abs=TOLERANCE)
        assert_greedy(ask(server, messages), second, inputs)
