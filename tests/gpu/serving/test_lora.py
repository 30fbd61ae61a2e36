"""Adapters in vLLM's LoRA layers and kernels, on a pipeline of two workers that have one layer each."""

from functools import partial

import pytest

from tests.gpu.serving import tiny_models
from tests.gpu.serving.harness import (
    GENERATING,
    across_sigkill,
    ask,
    ask_whole,
    assert_greedy,
    assert_limited,
    assert_loop_closed,
    limits,
    prompt_for,
    serve,
    together,
    workers_of,
)
from tests.support.adapters import write_adapter
from tests.support.chat import user

pytestmark = pytest.mark.slow

QUESTION = [user("When is high tide?")]
LOAD = "/v1/load_lora_adapter"
# vLLM fuses each of the first two with its neighbours.
EVERYWHERE = [
    f"model.layers.{at}.{name}"
    for at in (0, 1)
    for name in ("self_attn.v_proj", "mlp.up_proj", "mlp.down_proj")
]
ADAPTERS = {
    "everywhere": EVERYWHERE,
    # The first worker has no layer for this one, which is no reason to refuse it.
    "last": ["model.layers.1.self_attn.o_proj"],
}


@pytest.fixture(scope="module")
def models(folder):
    """transformers' model for each name that the server has."""
    base = tiny_models.llama(folder)
    adapted = {name: tiny_models.adapted(base, folder / name, names) for name, names in ADAPTERS.items()}
    return adapted | {"base": base}


@pytest.fixture(scope="module")
def server(folder, models):
    flags = ["--served-model-name", "base", "--pipeline-parallel-size", 2, "--enable-lora", "--max-loras", 2]
    flags += ["--lora-modules", f"everywhere={folder / 'everywhere'}"]
    with serve(folder, *GENERATING, *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as server:
        server.http.post(
            LOAD, json={"lora_name": "last", "lora_path": str(folder / "last")}
        ).raise_for_status()
        yield server


def test_two_adapters_and_the_base_model_share_a_batch_but_no_cache(server, models):
    assert_greedy(ask(server, QUESTION, max_tokens=1), models["base"], prompt_for(QUESTION))
    replies = together(*(partial(ask_whole, server, QUESTION, model=name, max_tokens=5) for name in models))
    for reply, model in zip(replies, models.values(), strict=True):
        assert_greedy(reply, model, prompt_for(QUESTION))
    assert len({tuple(reply["token_ids"]) for reply in replies}) == 3
    assert [reply["cached_tokens"] > 0 for reply in replies] == [False, False, True]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("model.layers.2.self_attn.v_proj", "match no layer"),
        ("lm_head", "need --enable-lora-embedding-modules"),
    ],
)
def test_an_adapter_that_the_workers_would_partly_ignore_is_refused(server, tmp_path, name, reason):
    adapter = write_adapter(tmp_path, dict.fromkeys(["model.layers.0.self_attn.v_proj", name], (64, 64)))
    response = server.http.post(LOAD, json={"lora_name": "ignored", "lora_path": adapter})
    assert response.status_code == 400
    assert f"{name} {reason}" in response.json()["error"]["message"]
    assert server.metric("prefrontal_engine_restarts_total") == 0


def test_a_loop_is_closed_while_another_request_is_in_the_pipeline(server, models):
    _, greedy = together(
        partial(assert_loop_closed, server, models["base"], QUESTION),
        partial(ask, server, QUESTION, max_tokens=32),
    )
    assert_greedy(greedy, models["base"], prompt_for(QUESTION))


def test_replies_keep_their_adapters_after_a_worker_is_killed(server, models):
    limited, greedy = across_sigkill(
        server,
        partial(ask, server, QUESTION, model="everywhere", **limits(8, 6)),
        partial(ask, server, QUESTION, model="last", max_tokens=16),
        victim=workers_of(server)[0],
    )
    assert_limited(limited, models["everywhere"], prompt_for(QUESTION), 8, 6)
    assert_greedy(greedy, models["last"], prompt_for(QUESTION))
