"""The vision encoder of a model that sees, and the outputs that the scheduler has it keep."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel
from vllm.multimodal.inputs import MultiModalFeatureSpec

from app.engine.plugins.cpu.network import MediaRows


class VisionEncoder:
    """Idle with a model that has none: no request of such a model has features."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        # One row for each position that an image fills, by the image's hash.
        self._outputs: dict[str, torch.Tensor] = {}

    def encode(self, feature: MultiModalFeatureSpec) -> None:
        tiles = feature.data.get_data()
        output = self._model.get_image_features(
            tiles["pixel_values"][None], tiles["pixel_attention_mask"][None]
        )
        self._outputs[feature.identifier] = torch.cat(list(output.pooler_output))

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
