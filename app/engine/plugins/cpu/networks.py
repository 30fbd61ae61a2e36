"""A model's forward pass on the CPU, and that of its vision encoder.

`SequentialNetwork` runs any model, one request at a time. `PagedNetwork` runs a whole step at once, over the
scheduler's blocks. A CPU spends a decode step reading weights, so such a batch costs little more than one
request. Shared blocks also make prefix-cache hits real.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from vllm.multimodal.inputs import MultiModalFeatureSpec

from app.engine.device import CPU_VISION_TYPES


class MediaRows(NamedTuple):
    """An encoder's output, which takes the place of the embeddings at these positions of a segment."""

    positions: torch.Tensor
    rows: torch.Tensor


@dataclass(frozen=True)
class Segment:
    """The tokens of one request that a step computes."""

    request_id: str
    token_ids: torch.Tensor
    start: int
    blocks: Sequence[int]
    num_logits: int
    """How many of the last positions need logits; at least one."""
    media: Sequence[MediaRows] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


def _model_input(model: PreTrainedModel, segments: Sequence[Segment]) -> dict[str, torch.Tensor]:
    """The segments in one row: as token ids or, if any has media, as embeddings."""
    token_ids = torch.cat([segment.token_ids for segment in segments])
    if not any(segment.media for segment in segments):
        return {"input_ids": token_ids[None]}
    embeddings = model.get_input_embeddings()(token_ids)
    start = 0
    for segment in segments:
        for positions, rows in segment.media:
            embeddings[start + positions] = rows
        start += len(segment.token_ids)
    return {"inputs_embeds": embeddings[None]}


class Network(Protocol):
    """The forward pass, with whatever it caches between steps."""

    def forward(self, segments: Sequence[Segment]) -> Sequence[torch.Tensor]:
        """Each segment's logits, as `[num_logits, vocabulary]`."""

    def forget(self, request_id: str) -> None: ...


class SequentialNetwork:
    """Runs requests one by one, each with the model's own kind of cache. Nothing is shared between them."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._caches: dict[str, Any] = {}

    def forward(self, segments: Sequence[Segment]) -> Sequence[torch.Tensor]:
        return [self._extend(segment) for segment in segments]

    def forget(self, request_id: str) -> None:
        self._caches.pop(request_id, None)

    def _extend(self, segment: Segment) -> torch.Tensor:
        output = self._model(
            **_model_input(self._model, [segment]),
            position_ids=torch.arange(segment.start, segment.end)[None],
            # Deprecated, but the one name that remote code and every transformers vLLM allows all read.
            past_key_values=self._caches.get(segment.request_id),
            use_cache=True,
            logits_to_keep=segment.num_logits,
        )
        self._caches[segment.request_id] = output.past_key_values
        return output.logits[0, -segment.num_logits :]


# Architectures in which tokens meet only in plain causal attention. The tests check each one.
PAGED_MODEL_TYPES = frozenset({"granite", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3"})
ATTENTION = "prefrontal_blocks"


def can_page(config: PreTrainedConfig) -> bool:
    """Whether `PagedNetwork` can run this model."""
    if config.model_type in CPU_VISION_TYPES:
        config = config.text_config
    return config.model_type in PAGED_MODEL_TYPES and not getattr(config, "sliding_window", None)


class PagedNetwork:
    """Runs all of a step's segments as one row, with attention over the scheduler's cache blocks."""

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
            **_model_input(self._model, segments),
            position_ids=torch.cat([torch.arange(segment.start, segment.end) for segment in segments])[None],
            use_cache=False,
            logits_to_keep=torch.cat(kept),
            step=_Step(self._cache, segments),
        )
        return output.logits[0].split([segment.num_logits for segment in segments])

    def forget(self, request_id: str) -> None:
        """Do nothing, since the scheduler owns the blocks."""


class _Cache:
    """Each layer's keys and values, with one slot for each token of each block."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self._num_slots = num_blocks * block_size
        self._block_size = block_size
        self._layers: dict[int, torch.Tensor] = {}

    def slots(self, segment: Segment) -> torch.Tensor:
        """Where each token of the request lies, up to the end of the segment."""
        firsts = torch.tensor(segment.blocks) * self._block_size
        return (firsts[:, None] + torch.arange(self._block_size)).flatten()[: segment.end]

    def write(self, layer: int, slots: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
        if layer not in self._layers:
            # Left uninitialised, so that memory is only taken as blocks come into use.
            self._layers[layer] = entries.new_empty((self._num_slots, *entries.shape[1:]))
        return self._layers[layer].index_copy_(0, slots, entries)


class _Step:
    """The layout of one step, which all layers share."""

    def __init__(self, cache: _Cache, segments: Sequence[Segment]) -> None:
        self._cache = cache
        self._lengths = [len(segment.token_ids) for segment in segments]
        self._slots = [cache.slots(segment) for segment in segments]
        self._new_slots = torch.cat(
            [slots[each.start :] for each, slots in zip(segments, self._slots, strict=True)]
        )
        self._attention_masks = [
            torch.arange(each.end) <= torch.arange(each.start, each.end)[:, None] for each in segments
        ]

    def attend(self, layer: int, query: torch.Tensor, entries: torch.Tensor, scale: float) -> torch.Tensor:
        # All are written before any is read: a request may hit blocks that another fills in this step.
        stored = self._cache.write(layer, self._new_slots, entries)
        outputs = []
        for own, slots, attention_mask in zip(
            query.split(self._lengths, 2), self._slots, self._attention_masks, strict=True
        ):
            keys, values = stored.index_select(0, slots).permute(1, 2, 0, 3).split(1)
            outputs.append(
                scaled_dot_product_attention(own, keys, values, attention_mask, scale=scale, enable_gqa=True)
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
    """Attention for transformers to call, from `[1, heads, tokens, size]` to `[1, tokens, heads, size]`."""
    entries = torch.cat((key, value)).permute(2, 0, 1, 3)
    return step.attend(module.layer_idx, query, entries, scaling).transpose(1, 2), None


class VisionEncoder:
    """Encodes images, and keeps each result until the scheduler frees it. A text model never calls it."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        # One row for each position that an image fills, by the image's hash.
        self._outputs: dict[str, torch.Tensor] = {}

    def encode(self, feature: MultiModalFeatureSpec) -> None:
        assert feature.data
        tiles: dict[str, Any] = feature.data.get_data()
        output = self._model.get_image_features(
            tiles["pixel_values"][None], tiles["pixel_attention_mask"][None]
        )
        self._outputs[feature.identifier] = torch.cat(list(output.pooler_output))

    def clear(self) -> None:
        self._outputs.clear()

    def free(self, identifiers: Sequence[str]) -> None:
        for identifier in identifiers:
            self._outputs.pop(identifier, None)

    def rows(self, features: Sequence[MultiModalFeatureSpec], start: int, end: int) -> list[MediaRows]:
        """What the images give to the tokens from `start` to `end`, which may begin or end inside one."""
        found = []
        for feature in features:
            place = feature.mm_position
            first, last = max(start - place.offset, 0), min(end - place.offset, place.length)
            if first >= last:
                continue
            positions = torch.arange(first, last)
            if place.is_embed is not None:  # The others are markup, such as the names of tiles.
                positions = positions[place.is_embed[first:last]]
            # The scheduler has no image encoded for its markup alone.
            if len(positions):
                first_row, last_row = place.get_embeds_indices_in_range(first, last)
                rows = self._outputs[feature.identifier][first_row:last_row]
                found.append(MediaRows(positions + place.offset - start, rows))
        return found
