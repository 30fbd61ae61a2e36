"""What the worker asks of a model's network, and the form of it that suits any transformers model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from transformers import PreTrainedModel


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


def model_input(model: PreTrainedModel, segments: Sequence[Segment]) -> dict[str, torch.Tensor]:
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
            **model_input(self._model, [segment]),
            position_ids=torch.arange(segment.start, segment.end)[None],
            # Deprecated, but the one name that remote code and every transformers vLLM allows all read.
            past_key_values=self._caches.get(segment.request_id),
            use_cache=True,
            logits_to_keep=segment.num_logits,
        )
        self._caches[segment.request_id] = output.past_key_values
        return output.logits[0, -segment.num_logits :]
