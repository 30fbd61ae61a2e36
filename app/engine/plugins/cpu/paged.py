"""One forward pass for a whole step, with keys and values kept in the blocks that the scheduler assigns.

A CPU spends a decode step reading weights, so a batch costs little more than one request.
Shared blocks also make prefix-cache hits real.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from app.engine.device import CPU_VISION_TYPES
from app.engine.plugins.cpu.network import Segment, model_input

# Architectures in which tokens meet only in plain causal attention. The tests check each one.
PAGED_MODEL_TYPES = frozenset({"granite", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3"})
ATTENTION = "prefrontal_blocks"


def can_page(config: PreTrainedConfig) -> bool:
    if config.model_type in CPU_VISION_TYPES:
        config = config.text_config
    return config.model_type in PAGED_MODEL_TYPES and not getattr(config, "sliding_window", None)


class PagedNetwork:
    def __init__(self, model: PreTrainedModel, num_blocks: int, block_size: int) -> None:
        AttentionInterface.register(ATTENTION, _attention)
        has_encoder = model.config.model_type in CPU_VISION_TYPES
        model.set_attn_implementation({"text_config": ATTENTION} if has_encoder else ATTENTION)
        self._model = model
        self._cache = _Cache(num_blocks, block_size)

    def forward(self, segments: Sequence[Segment]) -> Sequence[torch.Tensor]:
        ends = accumulate(len(segment.token_ids) for segment in segments)
        kept = [
            torch.arange(end - segment.num_logits, end) for segment, end in zip(segments, ends, strict=True)
        ]
        output = self._model(
            **model_input(self._model, segments),
            position_ids=torch.cat([torch.arange(segment.start, segment.end) for segment in segments])[None],
            use_cache=False,
            logits_to_keep=torch.cat(kept),
            step=_Step(self._cache, segments),
        )
        return output.logits[0].split([segment.num_logits for segment in segments])

    def forget(self, request_id: str) -> None:
        """The scheduler owns the blocks."""


class _Cache:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self._num_cells = num_blocks * block_size
        self._block_size = block_size
        self._layers: dict[int, torch.Tensor] = {}

    def cells(self, segment: Segment) -> torch.Tensor:
        """Where each token of the request lies, up to the end of the segment."""
        firsts = torch.tensor(segment.blocks) * self._block_size
        return (firsts[:, None] + torch.arange(self._block_size)).flatten()[: segment.end]

    def write(self, layer: int, cells: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
        if layer not in self._layers:
            # Left uninitialised, so that memory is only taken as blocks come into use.
            self._layers[layer] = entries.new_empty((self._num_cells, *entries.shape[1:]))
        return self._layers[layer].index_copy_(0, cells, entries)


class _Step:
    """The layout of one step, which all layers share."""

    def __init__(self, cache: _Cache, segments: Sequence[Segment]) -> None:
        self._cache = cache
        self._lengths = [len(segment.token_ids) for segment in segments]
        self._cells = [cache.cells(segment) for segment in segments]
        self._new_cells = torch.cat(
            [cells[each.start :] for each, cells in zip(segments, self._cells, strict=True)]
        )
        self._masks = [
            torch.arange(each.end) <= torch.arange(each.start, each.end)[:, None] for each in segments
        ]

    def attend(self, layer: int, query: torch.Tensor, entries: torch.Tensor, scale: float) -> torch.Tensor:
        # All are written before any is read: a request may hit blocks that another fills in this step.
        stored = self._cache.write(layer, self._new_cells, entries)
        outputs = []
        for own, cells, mask in zip(query.split(self._lengths, 2), self._cells, self._masks, strict=True):
            keys, values = stored.index_select(0, cells).permute(1, 2, 0, 3).split(1)
            outputs.append(
                scaled_dot_product_attention(own, keys, values, mask, scale=scale, enable_gqa=True)
            )
        return torch.cat(outputs, dim=2)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    step: _Step,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """transformers passes `[1, heads, tokens, size]` and expects `[1, tokens, heads, size]`."""
    entries = torch.cat((key, value)).permute(2, 0, 1, 3)
    return step.attend(module.layer_idx, query, entries, scaling).transpose(1, 2), None
