"""Both forms of the model against one plain forward pass, on small random weights."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from vllm.multimodal.inputs import PlaceholderRange

from app.engine.device import CPU_VISION_TYPES
from app.engine.plugins.cpu.networks import (
    PAGED_MODEL_TYPES,
    PagedNetwork,
    Segment,
    SequentialNetwork,
    VisionEncoder,
    can_page,
)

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
    model = (
        PagedNetwork(weights, num_blocks=6, block_size=4) if can_page(config) else SequentialNetwork(weights)
    )
    for step in STEPS:
        segments = [Segment(n, ids[n][a:b], a, BLOCKS[n], min(3, b - a)) for n, (a, b) in step.items()]
        for segment, logits in zip(segments, model.forward(segments), strict=True):
            truth = expected[segment.request_id][segment.end - segment.num_logits : segment.end]
            torch.testing.assert_close(logits, truth, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", sorted(CPU_VISION_TYPES))
@torch.no_grad()
def test_chunks_that_end_inside_an_image_give_the_logits_of_a_whole_pass(model_type):
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        model_type,
        text_config=SMALL | {"model_type": "llama"},
        vision_config=vision | {"image_size": 16, "patch_size": 4},
        image_token_id=63,
        pad_token_id=0,
    )
    weights = AutoModelForImageTextToText.from_config(config).eval()
    # Two tiles of four positions, with a token of markup before each.
    ids = torch.tensor([1, 2, 63, 63, 63, 63, 3, 63, 63, 63, 63, 4])
    tiles = {"pixel_values": torch.randn(2, 3, 16, 16), "pixel_attention_mask": torch.ones(2, 16, 16).long()}
    expected = weights(ids[None], **{name: value[None] for name, value in tiles.items()}).logits[0]

    place = PlaceholderRange(offset=1, length=10, is_embed=ids[1:11] == 63)
    feature = SimpleNamespace(data=SimpleNamespace(get_data=lambda: tiles), identifier="a", mm_position=place)
    encoder, network = VisionEncoder(weights), PagedNetwork(weights, num_blocks=6, block_size=4)
    for start, end in [(0, 2), (2, 4), (4, 9), (9, 12)]:
        if start == 2:
            encoder.encode(feature)
        segment = Segment(
            "a", ids[start:end], start, BLOCKS["a"], end - start, encoder.rows([feature], start, end)
        )
        torch.testing.assert_close(network.forward([segment])[0], expected[start:end], atol=1e-4, rtol=1e-4)


def test_a_sliding_window_rules_out_paging():
    assert not can_page(AutoConfig.for_model("mistral", sliding_window=4096))
