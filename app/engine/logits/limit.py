"""A request's limit on thinking, as it travels to the workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams

LIMIT_KEY = "prefrontal_thinking"
UNLIMITED = 2**31


@dataclass(frozen=True)
class ThinkingLimit:
    opener: Sequence[int]
    closer: Sequence[int]
    call_openers: Sequence[Sequence[int]]
    starts_open: bool
    budget: int | None = None
    """The most tokens between the markers."""
    close_by: int | None = None
    """The latest position in the output, from 0, at which the closer may begin."""
    lead_in: Sequence[int] = ()
    """Forced before the closer, and counted within both limits."""


def limit_thinking(params: "SamplingParams", limit: ThinkingLimit) -> None:
    if not limit.closer or (limit.budget is None and limit.close_by is None):
        return
    limits = [UNLIMITED if n is None else min(max(n, 0), UNLIMITED) for n in (limit.budget, limit.close_by)]
    lead_in = limit.lead_in if min(limits) >= len(limit.lead_in) else ()
    markers = list(map(list, (limit.opener, lead_in, limit.closer, *limit.call_openers)))
    budget, close_by = (n - len(lead_in) for n in limits)
    params.extra_args = {
        **(params.extra_args or {}),
        LIMIT_KEY: [markers, limit.starts_open, budget, close_by],
    }
