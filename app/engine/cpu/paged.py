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

from app.engine.cpu.model import Chunk

# Architectures in which tokens meet only in plain causal attention. The tests check each one.
PAGED_MODEL_TYPES = frozenset({"granite", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3"})
ATTENTION = "prefrontal_blocks"


def can_page(config: PreTrainedConfig) -> bool:
    return config.model_type in PAGED_MODEL_TYPES and not getattr(config, "sliding_window", None)


class PagedModel:
    def __init__(self, model: PreTrainedModel, num_blocks: int, block_size: int) -> None:
        AttentionInterface.register(ATTENTION, _attention)
        model.set_attn_implementation(ATTENTION)
        self._model = model
        self._cache = _Cache(num_blocks, block_size)

    def forward(self, chunks: Sequence[Chunk]) -> Sequence[torch.Tensor]:
        ends = accumulate(len(chunk.token_ids) for chunk in chunks)
        kept = [torch.arange(end - chunk.num_logits, end) for chunk, end in zip(chunks, ends, strict=True)]
        output = self._model(
            input_ids=torch.cat([chunk.token_ids for chunk in chunks])[None],
            position_ids=torch.cat([torch.arange(chunk.start, chunk.end) for chunk in chunks])[None],
            use_cache=False,
            logits_to_keep=torch.cat(kept),
            step=_Step(self._cache, chunks),
        )
        return output.logits[0].split([chunk.num_logits for chunk in chunks])

    def forget(self, request_id: str) -> None:
        """The scheduler owns the blocks."""


class _Cache:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self._num_cells = num_blocks * block_size
        self._block_size = block_size
        self._layers: dict[int, torch.Tensor] = {}

    def cells(self, chunk: Chunk) -> torch.Tensor:
        """Where each token of the request lies, up to the end of the chunk."""
        firsts = torch.tensor(chunk.blocks) * self._block_size
        return (firsts[:, None] + torch.arange(self._block_size)).flatten()[: chunk.end]

    def write(self, layer: int, cells: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
        if layer not in self._layers:
            # Left uninitialised, so that memory is only taken as blocks come into use.
            self._layers[layer] = entries.new_empty((self._num_cells, *entries.shape[1:]))
        return self._layers[layer].index_copy_(0, cells, entries)


class _Step:
    """The layout of one step, which all layers share."""

    def __init__(self, cache: _Cache, chunks: Sequence[Chunk]) -> None:
        self._cache = cache
        self._lengths = [len(chunk.token_ids) for chunk in chunks]
        self._cells = [cache.cells(chunk) for chunk in chunks]
        self._new_cells = torch.cat([cells[c.start :] for c, cells in zip(chunks, self._cells, strict=True)])
        self._masks = [torch.arange(c.end) <= torch.arange(c.start, c.end)[:, None] for c in chunks]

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
