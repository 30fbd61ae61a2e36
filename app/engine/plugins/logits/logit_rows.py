"""Finds some requests' rows in a step's logits, and their histories, without waiting for the device."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch

from app.processors.interface import PADDING, upload

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState

T = TypeVar("T")
_NEVER = 2**62


class Member(NamedTuple):
    """A request of the step, as far as the host knows it."""

    place: int
    """Its index in the batch, which changes from step to step."""
    slot: int
    prompt_length: int
    max_output: int
    """An upper bound on the output before its last row; exact without speculation."""


class Step:
    def __init__(self, ctx: "LogitsContext", states: "LogitsProcRequestState", max_drafts: int) -> None:
        self.ctx = ctx
        self.states = states
        has_drafts = len(ctx.pos) != len(ctx.idx_mapping_np)
        self.rows_each = max_drafts + 1 if has_drafts else 1


class Watchlist:
    """The requests that need work, each from some length on. A step with none costs no loop in Python."""

    def __init__(self, states: "LogitsProcRequestState") -> None:
        self._states = states
        self._from_length = np.full(states.max_num_reqs, _NEVER, np.int64)

    def watch(self, slot: int, from_output_length: int = 0) -> None:
        length = int(self._states.prompt_len.np[slot]) + from_output_length
        # While a request has prefill to do, vLLM discards its row.
        self._from_length[slot] = max(length, int(self._states.prefill_len.np[slot]))

    def drop(self, slot: int) -> None:
        self._from_length[slot] = _NEVER

    def members(self, step: Step) -> list[Member]:
        slots = step.ctx.idx_mapping_np
        bounds = step.ctx.seq_lens_upper_bound_np[: len(slots)]  # vLLM pads this array.
        places = np.flatnonzero(bounds >= self._from_length.take(slots))
        if not len(places):
            return []
        prompt_lengths = self._states.prompt_len.np[slots[places]]
        columns = (places, slots[places], prompt_lengths, bounds[places] - prompt_lengths)
        return list(map(Member, *(column.tolist() for column in columns)))


class MemberRows:
    """The rows of some members in a step's logits: `rows_each` for each member, in order.

    With speculation, a request has a row for its next token and one more for each draft. Only the device
    knows how many drafts that is, and the host must know every shape. So each member gets the most that it
    could have, and one with fewer repeats its last row.
    """

    def __init__(self, step: Step, members: Sequence[Member]) -> None:
        self._step = step
        self.members = members
        ctx = step.ctx
        table = [
            (m.place, m.slot, m.prompt_length, draft) for m in members for draft in range(step.rows_each)
        ]
        places, self._slots, self.prompt_lengths, drafts = upload(table, ctx.pos.device).T.contiguous()
        self.indices = places
        if step.rows_each > 1:
            # For each row of the logits, the place of its request in the batch.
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
        if self._step.rows_each > 1:
            # Unequal copies of a row would race, and tensor-parallel ranks could then disagree.
            edited = edited[self._originals]
        logits[self.indices] = edited

    def without_drafts(self, values: torch.Tensor) -> torch.Tensor:
        """From a value for each row to that of each member's first row, whose history is all committed."""
        return values[:: self._step.rows_each].contiguous()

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
    """Leave each of these rows just its token, whatever was masked before. -1 leaves the row alone.

    The host doesn't know which rows are forced, and vLLM has set no memory aside for a copy of them. So one
    number is added to each whole row in place, -inf or 0, and then the token's own logit is put back.
    """
    is_forced, columns = tokens != PADDING, tokens.clamp(min=0)
    kept = logits[indices, columns]
    added = torch.where(is_forced, -torch.inf, 0.0)
    logits.index_add_(0, indices, added[:, None].expand(-1, logits.shape[1]))
    logits[indices, columns] = kept.masked_fill(is_forced, 0.0)


class Readback:
    def __init__(self, tensor: torch.Tensor) -> None:
        # PyTorch pins the memory of such a copy, and queues it behind the work that makes the tensor.
        self._copy = tensor.to("cpu", non_blocking=True)
        self._copied = None
        if tensor.device.type != "cpu":
            # The copy is on the current stream of the tensor's device, which need not be the current device.
            self._copied = torch.Event(tensor.device)
            self._copied.record(torch.accelerator.current_stream(tensor.device))

    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def values(self) -> list[list[int]]:
        """Only once the copy has arrived."""
        return self._copy.tolist()
