"""A request's limit on thinking, as it travels to the workers."""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from parsers.introspection import ReasoningAutomaton

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams

LIMIT_KEY = "prefrontal_thinking"
UNLIMITED = 2**31


class ReasoningFormat(msgspec.Struct, frozen=True):
    """All that a worker needs to know of a family: where its reasoning ends, and how to end it."""

    automaton: ReasoningAutomaton
    # Forced before the closer, and counted within both limits.
    lead_in: list[int]
    closer: list[int]

    def pack(self) -> str:
        """The format as text. Each limited request carries it, and a worker unpacks it only once."""
        return base64.b64encode(zlib.compress(msgspec.msgpack.encode(self), level=9)).decode()

    @classmethod
    def unpack(cls, packed: str) -> "ReasoningFormat":
        return msgspec.msgpack.decode(zlib.decompress(base64.b64decode(packed)), type=cls)


@dataclass(frozen=True)
class ThinkingLimit:
    """When a request's reasoning must close, and the tokens that close it."""

    packed_format: str
    opener: Sequence[int]
    lead_in: Sequence[int]
    closer: Sequence[int]
    starts_open: bool = False
    budget: int | None = None
    """The most tokens between the markers."""
    close_by: int | None = None
    """The latest position in the output, from 0, at which the closer may begin."""


class WorkerLimit(NamedTuple):
    """A limit as it stands in a request's `extra_args`. Both numbers say when `first_token` is due."""

    packed_format: str
    first_token: int
    starts_open: bool
    budget: int
    close_by: int


def limit_thinking(params: "SamplingParams", limit: ThinkingLimit) -> None:
    """Add the limit to a sequence's parameters. The lead-in is left out if it doesn't fit."""
    if limit.budget is None and limit.close_by is None:
        return
    budget, close_by = _clamped(limit.budget), _clamped(limit.close_by)
    lead_in = limit.lead_in
    if min(budget, close_by) < len(lead_in):
        lead_in = ()
    sent = WorkerLimit(
        packed_format=limit.packed_format,
        first_token=[*lead_in, *limit.closer][0],
        starts_open=limit.starts_open,
        budget=budget - len(lead_in),
        close_by=close_by - len(lead_in),
    )
    params.extra_args = {**(params.extra_args or {}), LIMIT_KEY: list(sent)}


def _clamped(tokens: int | None) -> int:
    if tokens is None:
        return UNLIMITED
    return min(max(tokens, 0), UNLIMITED)
