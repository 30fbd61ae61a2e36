"""Routed experts and sampling masks from vLLM's workers, judged by transformers' router and logits."""

from functools import partial

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.gpu.serving import tiny_models
from tests.gpu.serving.harness import GENERATING, TOLERANCE, across_sigkill, serve, together
from tests.gpu.serving.tiny_models import tokenizer
from tests.support.chat import user
from tests.support.client import Client, wait_until
from tests.support.server import Server, environment
from tests.support.stub_aux import read_experts
from tests.support.tokens import GENERATE

pytestmark = pytest.mark.slow

MASKS = ["--return-sampling-mask", "--logprobs-mode", "processed_logprobs"]
EXPERTS = ["--enable-return-routed-experts"]
SAMPLED = {"temperature": 1.5, "top_k": 12, "top_p": 0.8, "seed": 7, "max_tokens": 6, "ignore_eos": True}
PROMPT = tokenizer().encode("When is high tide in the harbour of Brest today?")


@pytest.fixture(scope="module")
def model(folder):
    return tiny_models.experts(folder)


def generate(server, prompt=PROMPT, **params):
    params = SAMPLED | {"logprobs": 0} | params
    return server.post(GENERATE, token_ids=prompt, sampling_params=params)


def assert_routed(choice, model, prompt, start=0):
    tokens = torch.tensor([[*prompt, *choice["token_ids"][:-1]]])
    logits = torch.stack(model(tokens, output_router_logits=True).router_logits, dim=1)
    expected = logits.topk(model.config.num_experts_per_tok).indices.sort().values[start:]
    assert torch.from_numpy(read_experts(choice)).sort().values.tolist() == expected.tolist()


def assert_masked(choice, model, prompt, allowed=None):
    tokens = choice["token_ids"]
    logits = model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, -len(tokens) :]
    if allowed:
        logits[:, [token for token in range(logits.shape[1]) if token not in allowed]] = -torch.inf
    for warp in (TemperatureLogitsWarper(1.5), TopKLogitsWarper(12), TopPLogitsWarper(0.8)):
        logits = warp(None, logits)
    assert choice["sampling_mask"] == [row.isfinite().nonzero()[:, 0].tolist() for row in logits]
    expected = logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()
    found = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert found == pytest.approx(expected, abs=TOLERANCE)
    assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": len(tokens)}]


def assert_described(reply, model, prompt=PROMPT, start=0):
    for choice in reply["choices"]:
        assert_routed(choice, model, prompt, start)
        assert_masked(choice, model, prompt)


@pytest.fixture(scope="class")
def server(folder, model):
    """Its cache has room for 128 tokens."""
    flags = ["--num-gpu-blocks-override", 9, "--max-model-len", 112]
    with serve(folder, *GENERATING, *MASKS, *EXPERTS, *flags) as server:
        yield server


class TestOneWorker:
    def test_chunked_prefill_and_then_a_hit_in_the_prefix_cache(self, server, model):
        assert_described(generate(server), model)
        again = generate(server, n=2, routed_experts_prompt_start=5)
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
        assert_described(again, model, start=5)

    def test_a_prompt_that_was_cached_by_a_request_without_experts(self, server, model):
        prompt = PROMPT[::-1]
        server.events("/v1/completions", prompt=prompt, **SAMPLED | {"max_tokens": 1})
        assert_described(generate(server, prompt, max_tokens=2), model, prompt)

    def test_preemption(self, server, model):
        prompts = [[first, *PROMPT[:29]] for first in tokenizer().encode("abcd")]
        before = server.metric("vllm:num_preemptions_total")
        replies = together(*(partial(generate, server, prompt, max_tokens=8) for prompt in prompts))
        assert server.metric("vllm:num_preemptions_total") > before
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_described(reply, model, prompt)

    def test_a_budget_forces_its_closer_among_them(self, server, model):
        reply = server.chat([user("Tide?")], **SAMPLED, return_token_ids=True, thinking_budget=3)
        prompt = reply["prompt_token_ids"]
        assert_routed(reply["choices"][0], model, prompt)
        (choice,) = generate(server, prompt, thinking_token_budget=3)["choices"]
        assert choice["token_ids"] == reply["choices"][0]["token_ids"]
        assert choice["forced_token_positions"] == [2, 3]
        assert choice["sampling_mask"][2:4] == [[token] for token in tokenizer().encode("\n</think>")]

    def test_reasoning_that_loops_is_left_alone(self, server):
        fields = SAMPLED | {"logit_bias": {tokenizer().encode("z")[0]: 100}, "max_tokens": 45}
        (choice,) = server.chat([user("Tide?")], **fields)["choices"]
        assert choice["message"]["reasoning_content"] == "z" * 45
        assert server.metric("prefrontal_resumed_requests_total") == 0

    def test_they_go_on_after_the_engine_is_killed(self, server, model):
        (reply,) = across_sigkill(
            server, partial(generate, server, max_tokens=14), victim=server.engines()[0]
        )
        assert_described(reply, model)


def test_drafts(folder, model):
    """With two letters to choose from, some drafts are right, and a step brings several tokens."""
    drafts = '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}'
    allowed = tokenizer().encode("he")
    with serve(folder, *GENERATING, *MASKS, *EXPERTS, "--speculative-config", drafts) as server:
        (choice,) = generate(server, max_tokens=16, allowed_token_ids=allowed)["choices"]
        wait_until(lambda: server.metric("vllm:spec_decode_num_accepted_tokens_total"), 5)
    assert_routed(choice, model, PROMPT)
    assert_masked(choice, model, PROMPT, allowed)


def test_two_engines_and_two_front_ends(folder, model):
    """The engines are spawned, as on GPUs, so each checks the configuration without the host's patches."""
    flags = ["--data-parallel-size", 2, "--enable-expert-parallel", "--api-server-count", 2]
    with serve(folder, *GENERATING, *MASKS, *EXPERTS, *flags, VLLM_WORKER_MULTIPROC_METHOD="spawn") as server:
        clients, prompts = [Client(server.url) for _ in range(2)], [PROMPT, PROMPT[:20]]
        for rank, client in enumerate(clients):
            client.http.headers["x-data-parallel-rank"] = str(rank)
        replies = together(*(partial(generate, *pair) for pair in zip(clients, prompts, strict=True)))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_described(reply, model, prompt)


def test_the_cpu_executor_gives_masks(folder, model):
    """The longer prompt is still being prefilled in steps that sample for the shorter."""
    flags = ["--device", "cpu", "--max-model-len", 256, "--max-num-batched-tokens", 16, "--max-num-seqs", 4]
    prompts = [PROMPT * 3, PROMPT[:9]]
    with Server(folder, *flags, *MASKS, env=environment(OMP_NUM_THREADS="1")) as server:
        server.wait_ready()
        replies = together(*(partial(generate, server, prompt, n=2, max_tokens=20) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        for choice in reply["choices"]:
            assert_masked(choice, model, prompt)
