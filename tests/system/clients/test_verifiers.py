"""verifiers collects rollouts: with its training client, which sends token ids, and with its other one."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from tests.support.replay import say
from tests.support.server import Server
from tests.support.templates import SMOLLM2, SMOLLM3
from tests.support.tokens import ids_of

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("scripts") / "with_verifiers.py"
QUESTIONS = ("Name one colour.", "Name another.")


@pytest.fixture(scope="module")
def smollm2():
    with Server.smollm2() as server:
        yield server.wait_ready()


@pytest.fixture
def rollout(installed, run):
    def rollout(server, model, client, *messages):
        tokenizer = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.txt"])
        command = [installed("verifiers") / "python", SCRIPT, server.url, server.model, tokenizer, client]
        return json.loads(run(*command, *messages, HF_HUB_OFFLINE="1").splitlines()[-1])

    return rollout


def test_the_training_client_gets_the_logprobs_of_transformers(smollm2, rollout):
    trace = rollout(smollm2, SMOLLM2, "default", *QUESTIONS)
    assert len(trace["replies"]) == 2 and all(trace["replies"])
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    for branch in trace["branches"]:
        ids, sampled = torch.tensor(branch["ids"]), torch.tensor(branch["sampled"])
        with torch.no_grad():
            expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert sampled.sum() > 2
        got = torch.tensor(branch["logprobs"])[sampled]
        torch.testing.assert_close(got, expected[sampled[1:]], atol=1e-4, rtol=0)


def test_the_evaluation_client_gets_both_replies(smollm2, rollout):
    replies = rollout(smollm2, SMOLLM2, "eval", *QUESTIONS)["replies"]
    assert len(replies) == 2 and all(replies)


def test_a_renderer_that_extends_the_sampled_ids_gets_one_branch(hermes, rollout):
    replies = [["rend", "er", "ing", "<|eot_id|>"], ["Done.", "<|eot_id|>"]]
    trace = rollout(hermes, SMOLLM3, "llama-3", *map(say, replies))
    (branch,) = trace["branches"]
    sampled = [
        token for token, is_sampled in zip(branch["ids"], branch["sampled"], strict=True) if is_sampled
    ]
    pieces = [piece for reply in replies for piece in reply]
    assert sampled == [token for piece in pieces for token in ids_of(hermes, piece)]
