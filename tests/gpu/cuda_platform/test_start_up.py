"""Our arguments, configuration and front-end on vLLM's real CUDA platform, over a stub driver."""

import json
from functools import partial

import pytest

from app.engine.constraints import LIMIT_KEY, LOOP_KEY
from app.engine.device import Device, allow_cpu_fallback
from app.engine.processor_registry import LOGITS_HOOK, PROCESSORS_KEY
from tests.gpu.cuda_platform.checkpoints import CONFIGS, write_checkpoint
from tests.gpu.cuda_platform.stub_driver import GPU_NAME
from tests.gpu.other_process import OtherProcess
from tests.support.adapters import write_adapter
from tests.support.chat import CHAT
from tests.support.pictures import chat_image, plain, text, user
from tests.support.replay import say, saying
from tests.support.templates import EMBEDDER, SMOLVLM

pytestmark = pytest.mark.slow

# Our hook must cost a server none of vLLM's speed.
ON_A_GPU = {
    "device": Device(GPU_NAME, fallback=False),
    "start_method": "spawn",
    "worker": "vllm.v1.worker.gpu_worker.Worker",
    "parallel": (1, 1, 1),
    "async_scheduling": True,
    "cuda_graphs": "FULL_AND_PIECEWISE",
    "prefix_caching": True,
    "speculation": None,
    "logits_processors": [LOGITS_HOOK],
    "engine_plug_in": "app.engine.plugins.engine_core",
}
DEMANDING = {
    "messages": saying("<think>Hm.</think>{}"),
    "thinking_token_budget": 100,
    "response_format": {"type": "json_object"},
    "logits_processors": [{"name": "no_repeat_ngram"}],
    "logprobs": True,
}


@pytest.fixture(scope="module")
def start(with_driver):
    variables = with_driver | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    prepare = partial(allow_cpu_fallback, "auto")
    with OtherProcess("tests.gpu.cuda_platform.start_up", variables, prepare) as cuda:
        yield partial(cuda.call, "start")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    return {name: write_checkpoint(parent, name) for name in CONFIGS}


def assert_serves_text(start, words, **differences):
    configuration, [reply], [received] = start(words, [(CHAT, DEMANDING)])
    assert configuration == ON_A_GPU | differences
    message = json.loads(reply)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "{}")
    assert received["has_grammar"] and received["extra_args"] == {LIMIT_KEY, LOOP_KEY, PROCESSORS_KEY}


@pytest.mark.parametrize(
    ("kind", "sizes"), [("tensor", (2, 1, 1)), ("pipeline", (1, 2, 1)), ("data", (1, 1, 2))]
)
def test_parallelism(start, models, kind, sizes):
    assert_serves_text(start, [models["dense"], f"--{kind}-parallel-size", "2"], parallel=sizes)


def test_mtp(start, models):
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": 1})
    assert_serves_text(
        start, [models["experts"], "--speculative-config", speculation], speculation=("mtp", 1)
    )


def test_eagle(start, models):
    speculation = json.dumps({"method": "eagle3", "model": models["eagle_head"], "num_speculative_tokens": 3})
    assert_serves_text(
        start, [models["dense"], "--speculative-config", speculation], speculation=("eagle3", 3)
    )


def test_lora(start, models, tmp_path):
    loading = ("/v1/load_lora_adapter", {"lora_name": "sql", "lora_path": write_adapter(tmp_path / "sql")})
    requests = [loading, (CHAT, DEMANDING | {"model": "sql"}), (CHAT, DEMANDING)]
    configuration, _, received = start([models["dense"], "--enable-lora"], requests)
    assert configuration == ON_A_GPU
    assert [each["adapter"] for each in received] == ["sql", None]


def test_a_vision_model(start):
    messages = [user(chat_image(plain(128)), text(say("Grey.")))]
    configuration, [reply], [received] = start([SMOLVLM], [(CHAT, {"messages": messages})])
    assert configuration == ON_A_GPU
    assert json.loads(reply)["choices"][0]["message"]["content"] == "Grey."
    assert received["media"] == ["image"]


def test_a_pooling_model(start):
    configuration, [reply], [received] = start([EMBEDDER], [("/v1/embeddings", {"input": "Hello!"})])
    # Its workers would refuse a logits processor, and its pooler a prompt that is partly cached.
    expected = {"start_method": "spawn", "logits_processors": None, "prefix_caching": False}
    assert {name: configuration[name] for name in expected} == expected
    assert len(json.loads(reply)["data"][0]["embedding"]) == 384
    assert received["pooling_task"] == "embed"
