from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.server import Server
from tests.support.templates import GRANITE


class GreedyReply(NamedTuple):
    messages: list[dict]
    token_ids: list[int]
    # A row for each token.
    logprobs: torch.Tensor


@pytest.fixture(scope="package")
def reference():
    """The beginning of a reply, straight from transformers."""
    messages = [{"role": "user", "content": "Name three colours of the sea."}]
    prompt = AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    output = model.generate(
        **prompt, do_sample=False, max_new_tokens=4, output_logits=True, return_dict_in_generate=True
    )
    logits = torch.cat(output.logits)
    return GreedyReply(messages, output.sequences[0, -len(logits) :].tolist(), logits.log_softmax(-1))


@pytest.fixture(scope="package")
def granite(reference):
    """It starts after `reference` is made, so that the weights are never in memory twice.

    The model was not trained to think, but its vocabulary has the markers, and the parser lets it.
    """
    with Server.granite("--reasoning-parser", "qwen3") as server:
        yield server.wait_ready()
