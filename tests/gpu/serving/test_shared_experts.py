"""Two data-parallel engines that share the experts of a Qwen3 MoE, and so take every step together."""

from functools import partial

import pytest

from tests.gpu.serving import tiny_models
from tests.gpu.serving.harness import (
    GENERATING,
    across_sigkill,
    ask,
    assert_counted,
    assert_greedy,
    assert_limited,
    assert_scored,
    limits,
    prompt_for,
    serve,
)
from tests.support.chat import user
from tests.support.client import Client, wait_until

pytestmark = pytest.mark.slow

QUESTION = [user("When is high tide?")]
SAMPLED = {"temperature": 1.5, "seed": 7, "frequency_penalty": 1, "max_tokens": 14}


@pytest.fixture(scope="module")
def model(folder):
    return tiny_models.experts(folder)


@pytest.fixture(scope="module")
def adapted(folder, model):
    return tiny_models.adapted(model, folder / "tuned", ["model.layers.0.self_attn.o_proj"])


@pytest.fixture(scope="module")
def server(folder, adapted):
    flags = ["--data-parallel-size", 2, "--enable-expert-parallel", "--enable-lora"]
    flags += ["--lora-target-modules", "o_proj", "--lora-modules", f"tuned={folder / 'tuned'}"]
    with serve(folder, *GENERATING, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def ranks(server):
    """For each engine, a client whose requests go to it."""
    clients = [Client(server.url) for _ in range(2)]
    for rank, client in enumerate(clients):
        client.http.headers["x-data-parallel-rank"] = str(rank)
    return clients


def tokens_by_rank(server):
    wait_until(server.is_idle)
    return [server.metric("vllm:generation_tokens_total", engine=rank) for rank in "01"]


def test_an_idle_engine_lends_its_experts(server, ranks, model):
    before = tokens_by_rank(server)
    assert_greedy(ask(ranks[1], QUESTION, max_tokens=4), model, prompt_for(QUESTION))
    assert tokens_by_rank(server) == [before[0], before[1] + 4]


def test_the_replies_of_both_engines_go_on_after_one_is_killed(server, ranks, model, adapted):
    """The other engine is left waiting for the dead one in the middle of a step."""
    unbroken = ask(ranks[0], QUESTION, **SAMPLED)
    before = tokens_by_rank(server)
    sampled, greedy, limited, counted = across_sigkill(
        server,
        partial(ask, ranks[1], QUESTION, **SAMPLED),
        partial(ask, ranks[0], QUESTION, model="tuned", max_tokens=14),
        partial(ask, ranks[0], QUESTION, **limits(8, 4)),
        partial(ask, ranks[1], QUESTION, logits_processors=[{"name": "count"}], max_tokens=14),
        victim=server.engines()[-1],
    )
    prompt = prompt_for(QUESTION)
    assert sampled["token_ids"] == unbroken["token_ids"]
    assert sampled["token_ids"] != assert_scored(sampled, model, prompt).argmax(-1).tolist()
    assert_greedy(greedy, adapted, prompt)
    assert_limited(limited, model, prompt, 8, 4)
    assert_counted(counted, model, prompt)
    # Each went on in the rank where it began, and no token is counted twice.
    assert tokens_by_rank(server) == [before[0] + 14 + limited["tokens"], before[1] + 2 * 14]
