"""What a logits processor is given, and the decorators that make one. See docs/processors.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from pydantic import BaseModel, ConfigDict

A = TypeVar("A", bound=BaseModel)
# Stands where a tensor of token ids has no token.
PADDING = -1


class Arguments(BaseModel):
    """The base for a processor's arguments. By itself it accepts none."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


@dataclass(frozen=True, kw_only=True)
class Row(Generic[A]):
    """One token about to be sampled for one request."""

    request_id: str
    args: A
    seed: int
    logits: torch.Tensor
    """`[vocabulary]`, float32, on the device. Edit it in place."""
    prompt_ids: tuple[int, ...]
    output_ids: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Batch(Generic[A]):
    """Rows of requests that chose the processor. Each field has one entry for each row."""

    request_ids: Sequence[str]
    args: Sequence[A]
    seeds: Sequence[int]
    logits: torch.Tensor
    """`[rows, vocabulary]`, float32, on the device. Edit it in place."""
    output_lengths: torch.Tensor
    """`[rows]`, on the device: how many tokens have been generated before each row."""
    last_tokens: Callable[[int], torch.Tensor]
    """Given a count, the newest prompt and output tokens as `[rows, count]`, padded on the left with -1."""

    def tensor(self, values: Sequence[Any]) -> torch.Tensor:
        """Put host values on the device without waiting for it."""
        return upload(values, self.logits.device)


@dataclass(frozen=True)
class Processor:
    """A decorated function, with the model of its arguments."""

    function: Callable[[Any], object]
    arguments: type[BaseModel]
    is_batched: bool

    def __call__(self, work: Row[Any] | Batch[Any]) -> None:
        result = self.function(work)
        # Other servers' processors return new logits. Ignoring those would silently do nothing.
        if result is not None and result is not work.logits:
            raise TypeError("a processor edits the logits in place and returns nothing")


def per_request(arguments: type[A]) -> Callable[[Callable[[Row[A]], object]], Processor]:
    """Make a processor of a function that is called for each row."""
    return lambda function: Processor(function, _checked(arguments), is_batched=False)


def batched(arguments: type[A]) -> Callable[[Callable[[Batch[A]], object]], Processor]:
    """Make a processor of a function that is called for many rows at once."""
    return lambda function: Processor(function, _checked(arguments), is_batched=True)


def _checked(arguments: type[A]) -> type[A]:
    if not (isinstance(arguments, type) and issubclass(arguments, BaseModel)):
        raise TypeError("a processor's arguments must be a pydantic model")
    return arguments


def upload(values: Any, device: torch.device) -> torch.Tensor:
    """Copy a list or a numpy array to the device, without waiting for it."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # A copy from other memory would wait for the device.
    return tensor.to(device, non_blocking=True)
