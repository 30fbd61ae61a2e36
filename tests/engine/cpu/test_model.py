"""Both forms of the model against one plain forward pass, on small random weights."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from app.engine.cpu.model import Chunk, SequentialModel
from app.engine.cpu.paged import PAGED_MODEL_TYPES, PagedModel, can_page

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}
EXTRA = {
    "mistral": {"sliding_window": None},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma2": {"sliding_window": 4},
    "qwen3_5_text": {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
}
BLOCKS = {"a": [5, 0, 3], "b": [1, 4, 2]}
STEPS = [{"a": (0, 5)}, {"b": (0, 7), "a": (5, 9)}, {"a": (9, 10), "b": (7, 8)}]


@pytest.mark.parametrize("model_type", [*sorted(PAGED_MODEL_TYPES), "gemma2", "qwen3_5_text"])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@torch.no_grad()
def test_interleaved_chunks_give_the_logits_of_a_whole_pass(model_type):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SMALL, **EXTRA.get(model_type, {}))
    weights = AutoModelForCausalLM.from_config(config).eval()
    ids = {name: torch.randint(1, 64, (10,)) for name in BLOCKS}
    expected = {name: weights(ids[name][None]).logits[0] for name in BLOCKS}
    assert can_page(config) == (model_type in PAGED_MODEL_TYPES)
    model = PagedModel(weights, num_blocks=6, block_size=4) if can_page(config) else SequentialModel(weights)
    for step in STEPS:
        chunks = [Chunk(n, ids[n][a:b], a, BLOCKS[n], min(3, b - a)) for n, (a, b) in step.items()]
        for chunk, logits in zip(chunks, model.forward(chunks), strict=True):
            truth = expected[chunk.request_id][chunk.end - chunk.num_logits : chunk.end]
            torch.testing.assert_close(logits, truth, atol=1e-4, rtol=1e-4)


def test_a_sliding_window_rules_out_paging():
    assert not can_page(AutoConfig.for_model("mistral", sliding_window=4096))
