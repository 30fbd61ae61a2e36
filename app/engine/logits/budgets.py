"""Closes the reasoning of requests that have reached their limit.

vLLM's own budget doesn't do this job: it counts from a tag in the prompt, which a user can type, forces its
closer into a tool call, and has no limit by position.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from vllm.sampling_params import SamplingParams

from app.engine.logits.limit import LIMIT_KEY
from app.engine.logits.rows import Member, Rows, Step, force
from app.processors.interface import PADDING, upload
from app.processors.markers import Spellings
from app.processors.thinking import OPENING_TOKENS, ReasoningBlock


@dataclass(frozen=True)
class _Limit:
    block: ReasoningBlock
    numbers: tuple[int, int, int]
    has_grammar: bool
    watched: range
    """The output lengths at which a token may have to be forced. At all others the device does nothing."""


class Budgets:
    """Keeps no state that tokens change, so rejected drafts and preemption need no care."""

    def __init__(self, tokenizer: Any, vocab_size: int, device: torch.device, overshoot: int) -> None:
        """`overshoot` is how far the host's bound on an output length can lie above a row's true one."""
        self._spellings = Spellings(tokenizer, vocab_size)
        self._device = device
        self._overshoot = overshoot
        self._blocks: dict[tuple[tuple[int, ...], ...], ReasoningBlock] = {}
        self._limits: dict[int, _Limit] = {}

    def add_request(self, slot: int, params: SamplingParams) -> bool:
        self._limits.pop(slot, None)
        if LIMIT_KEY not in (params.extra_args or ()):
            return False
        markers, starts_open, budget, close_by = params.extra_args[LIMIT_KEY]
        earliest = min(budget, close_by)
        latest = earliest if starts_open else max(OPENING_TOKENS, min(budget + OPENING_TOKENS, close_by))
        self._limits[slot] = _Limit(
            self._block(tuple(map(tuple, markers))),
            (int(starts_open), budget, close_by),
            params.structured_outputs is not None,
            range(earliest, latest + len(markers[1] + markers[2]) + self._overshoot),
        )
        return True

    def _block(self, markers: tuple[tuple[int, ...], ...]) -> ReasoningBlock:
        if markers not in self._blocks:
            opener, lead_in, closer, *call_openers = markers
            self._blocks[markers] = ReasoningBlock(
                opener, closer, call_openers, self._spellings, self._device, lead_in
            )
        return self._blocks[markers]

    def apply(self, logits: torch.Tensor, step: Step) -> None:
        watched = defaultdict(list)
        for member in step.sampling(self._limits):
            limit = self._limits[member.slot]
            if member.most_output in limit.watched:
                watched[limit.block].append(member)
        for block, members in watched.items():
            self._close(logits, block, members, Rows(step, members))

    def _close(self, logits: torch.Tensor, block: ReasoningBlock, members: list[Member], rows: Rows) -> None:
        limits = [self._limits[member.slot] for member in members]
        table = upload(rows.spread((*limit.numbers, limit.has_grammar) for limit in limits), self._device)
        output = rows.tokens(rows.prompt_lengths, max(1, *(member.most_output for member in members)))
        tokens = block.forced_tokens(output, rows.output_lengths, table[:, :3])
        # The scheduler fails a request whose grammar rejects a token. Any other mask gives way.
        refused = table[:, 3].bool() & (logits[rows.indices, tokens] == -torch.inf)
        force(logits, rows.indices, tokens.masked_fill(refused, PADDING))
