"""What the worker asks of a model, and the form of it that suits any transformers model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from transformers import PreTrainedModel


@dataclass(frozen=True)
class Chunk:
    """The tokens of one request that a step computes."""

    request_id: str
    token_ids: torch.Tensor
    start: int
    blocks: Sequence[int]
    num_logits: int
    """How many of the last positions need logits; at least one."""

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Model(Protocol):
    def forward(self, chunks: Sequence[Chunk]) -> Sequence[torch.Tensor]:
        """Each chunk's logits, as `[num_logits, vocabulary]`."""

    def forget(self, request_id: str) -> None: ...


class SequentialModel:
    """Runs requests one by one, each with the model's own kind of cache. Nothing is shared between them."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._caches: dict[str, Any] = {}

    def forward(self, chunks: Sequence[Chunk]) -> Sequence[torch.Tensor]:
        return [self._extend(chunk) for chunk in chunks]

    def forget(self, request_id: str) -> None:
        self._caches.pop(request_id, None)

    def _extend(self, chunk: Chunk) -> torch.Tensor:
        output = self._model(
            input_ids=chunk.token_ids[None],
            position_ids=torch.arange(chunk.start, chunk.end)[None],
            # Deprecated, but the one name that remote code and every transformers vLLM allows all read.
            past_key_values=self._caches.get(chunk.request_id),
            use_cache=True,
            logits_to_keep=chunk.num_logits,
        )
        self._caches[chunk.request_id] = output.past_key_values
        return output.logits[0, -chunk.num_logits :]
