"""The processors that requests can choose: the built-in one, and those of `--logits-processor`."""

import os
import re
import sys
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Self

import torch
from pydantic import Field, model_validator
from torch.nn.functional import pad

from app.processors.interface import PADDING, Arguments, Batch, Processor, batched

_SPEC = re.compile(r"([A-Za-z0-9_.-]{1,64})=([\w.]+:[\w.]+)")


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
