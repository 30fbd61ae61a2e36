"""Finds some requests' rows in a step's logits, and their histories, without waiting for the device."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState

from app.processors.interface import PADDING, upload

T = TypeVar("T")


class Member(NamedTuple):
    """A request of the step, as far as the host knows it."""

    place: int
    slot: int
    prompt_length: int
    most_output: int
    """An upper bound on the output before its last row; exact without speculation."""


class Step:
    def __init__(self, ctx: LogitsContext, states: LogitsProcRequestState, max_drafts: int) -> None:
        self.ctx = ctx
        self.states = states
        self.rows_each = 1 if len(ctx.pos) == len(ctx.idx_mapping_np) else max_drafts + 1

    def sampling(self, slots: Collection[int]) -> list[Member]:
        """The requests in these slots, less those with prefill still to do, whose row vLLM discards."""
        if not slots:
            return []
        members = []
        bounds = self.ctx.seq_lens_upper_bound_np
        for place, slot in enumerate(self.ctx.idx_mapping_np.tolist()):
            if slot in slots and bounds[place] >= self.states.prefill_len.np[slot]:
                prompt_length = int(self.states.prompt_len.np[slot])
                members.append(Member(place, slot, prompt_length, int(bounds[place]) - prompt_length))
        return members


class Rows:
    """`rows_each` rows for each member, in order.

    Only the device knows how many drafts a request has, so one with fewer than the most repeats its last row.
    """

    def __init__(self, step: Step, members: Sequence[Member]) -> None:
        self._step = step
        ctx = step.ctx
        table = [
            (m.place, m.slot, m.prompt_length, draft) for m in members for draft in range(step.rows_each)
        ]
        places, self._slots, self.prompt_lengths, drafts = upload(table, ctx.pos.device).T.contiguous()
        self.indices = places
        if step.rows_each > 1:
            owners = (ctx.expanded_local_pos == 0).cumsum(dim=0) - 1
            wanted = torch.searchsorted(owners, places) + drafts
            self.indices = wanted.minimum(torch.searchsorted(owners, places, right=True) - 1)
            self._originals = torch.arange(len(table), device=places.device) - (wanted - self.indices)
        self.lengths = ctx.pos[self.indices].long() + 1
        self.output_lengths = self.lengths - self.prompt_lengths

    def spread(self, values: Iterable[T]) -> list[T]:
        """From a value for each member to a value for each row."""
        return [value for value in values for _ in range(self._step.rows_each)]

    def write(self, logits: torch.Tensor, edited: torch.Tensor) -> None:
        # Unequal copies of a row would race, and tensor-parallel ranks could then disagree.
        logits[self.indices] = edited[self._originals] if self._step.rows_each > 1 else edited

    def last_tokens(self, count: int) -> torch.Tensor:
        return self.tokens(self.lengths - count, count)

    def tokens(self, starts: torch.Tensor, count: int) -> torch.Tensor:
        """`count` tokens of each row's history, drafts included, with -1 where there is none."""
        ctx, committed = self._step.ctx, self._step.states.all_token_ids.gpu
        positions = starts[:, None] + torch.arange(count, device=starts.device)
        tokens = committed[self._slots[:, None], positions.clamp(0, committed.shape[1] - 1)].long()
        age = self.lengths[:, None] - 1 - positions
        if self._step.rows_each > 1:
            # The newest tokens are this step's drafts: the inputs of this row and of those just above it.
            inputs = ctx.input_ids[(self.indices[:, None] - age).clamp(0, len(ctx.input_ids) - 1)]
            tokens = tokens.where(age >= ctx.expanded_local_pos[self.indices, None], inputs)
        return tokens.where((positions >= 0) & (age >= 0), PADDING)


def force(logits: torch.Tensor, indices: torch.Tensor, tokens: torch.Tensor) -> None:
    """Leave each of these rows just its token, whatever was masked before. -1 leaves the row alone."""
    vocabulary = torch.arange(logits.shape[1], device=logits.device)
    certain = torch.where(vocabulary == tokens[:, None], 0.0, -torch.inf)
    logits[indices] = certain.where(tokens[:, None] != PADDING, logits[indices])
