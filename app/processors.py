"""Logits processors that requests choose by name: their interface, the built-in one, and their loading.

`__all__` is what an operator's own processor may use, as docs/processors.md shows. Nothing here imports vLLM.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Generic, Self, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch.nn.functional import pad

__all__ = ["Arguments", "Batch", "Row", "batched", "per_request"]

A = TypeVar("A", bound=BaseModel)
# Stands where a tensor of token ids has no token.
PADDING = -1
_SPEC = re.compile(r"([A-Za-z0-9_.-]{1,64})=([\w.]+:[\w.]+)")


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


class NoRepeatArguments(Arguments):
    """The arguments of `no_repeat_ngram`."""

    # The limits bound the memory of a step, which grows with their product.
    size: int = Field(32, ge=2, le=64, description="The length of the n-grams that may not recur")
    window: int = Field(1024, le=4096, description="How many of the latest output tokens are searched")

    @model_validator(mode="after")
    def _window_holds_an_ngram(self) -> Self:
        if self.window < self.size:
            raise ValueError("window must be at least size")
        return self


@batched(NoRepeatArguments)
def no_repeat_ngram(batch: Batch[NoRepeatArguments]) -> None:
    """Break loops, by forbidding the token that would repeat a recent n-gram of the output."""
    width = max(args.window for args in batch.args)
    longest = max(args.size for args in batch.args) - 1
    context, window = batch.tensor([(args.size - 1, args.window) for args in batch.args]).split(1, dim=1)
    tokens = batch.last_tokens(width)
    age = torch.arange(width, 0, -1, device=tokens.device)

    # What stands before each token, and last of all what stands before the next one.
    before = pad(tokens, (longest, 0), value=PADDING).unfold(1, longest, 1)
    counted = age[-longest:] <= context
    differs = (before[:, :-1] != before[:, -1:]).logical_and_(counted[:, None]).any(dim=2)
    repeats = ~differs & (age + context <= torch.minimum(window, batch.output_lengths[:, None]))

    # This edits the logits in place, since a copy of them is large.
    columns = tokens.clamp(min=0)
    unbanned = batch.logits.gather(1, columns)
    batch.logits.scatter_add_(1, columns, torch.where(repeats, -torch.inf, 0.0))
    # Where a grammar allows nothing but the repeat, the repeat stays.
    has_choice = batch.logits.amax(dim=1, keepdim=True) > -torch.inf
    batch.logits.scatter_(1, columns, torch.where(has_choice, batch.logits.gather(1, columns), unbanned))


def load_processors(specs: Iterable[str]) -> dict[str, Processor]:
    """Load the built-in processors and then the operator's `NAME=module:object`, in the order of running."""
    processors = {"no_repeat_ngram": no_repeat_ngram}
    for spec in specs:
        parts = _SPEC.fullmatch(spec.strip())
        if parts is None:
            raise ValueError(f"--logits-processor {spec}: expected NAME=module:object")
        name, target = parts.groups()
        if name in processors:
            raise ValueError(f"--logits-processor {spec}: the name {name} is taken")
        processors[name] = _load(spec, target)
    return processors


def _load(spec: str, target: str) -> Processor:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Python leaves it out for an installed command.
    try:
        found = resolve_name(target)
    except Exception as error:
        raise ValueError(f"--logits-processor {spec}: {type(error).__name__}: {error}") from error
    if not isinstance(found, Processor):
        raise ValueError(f"--logits-processor {spec}: decorate it with @per_request(...) or @batched(...)")
    return found
