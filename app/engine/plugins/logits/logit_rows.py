"""Finds some requests' rows in a step's logits, and their histories, without waiting for the device."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch

from app.processors import PADDING, upload

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState

T = TypeVar("T")
_NEVER = 2**62


class StepRequest(NamedTuple):
    """A request of the step, as far as the host knows it."""

    batch_index: int
    """Its index in the batch, which changes from step to step."""
    slot: int
    """Its index in vLLM's table of request states, which lasts until it ends or is preempted."""
    prompt_length: int
    max_output: int
    """An upper bound on the output before its last row; exact without speculation."""


class Step:
    """What vLLM tells a logits processor about one step, and how many rows a request may have in it."""

    def __init__(self, ctx: "LogitsContext", states: "LogitsProcRequestState", max_drafts: int) -> None:
        self.ctx = ctx
        self.states = states
        has_drafts = len(ctx.pos) != len(ctx.idx_mapping_np)
        self.rows_each = max_drafts + 1 if has_drafts else 1


class TrackedRequests:
    """The requests whose logits need work, each from some length on.

    A step with none of them costs no loop in Python.
    """

    def __init__(self, states: "LogitsProcRequestState") -> None:
        self._states = states
        self._from_length = np.full(states.max_num_reqs, _NEVER, np.int64)

    def track(self, slot: int, from_output_length: int = 0) -> None:
        length = int(self._states.prompt_len.np[slot]) + from_output_length
        # While a request has prefill to do, vLLM discards its row.
        self._from_length[slot] = max(length, int(self._states.prefill_len.np[slot]))

    def drop(self, slot: int) -> None:
        self._from_length[slot] = _NEVER

    def in_step(self, step: Step) -> list[StepRequest]:
        """The tracked requests of this step that may have reached their length."""
        slots = step.ctx.idx_mapping_np
        bounds = step.ctx.seq_lens_upper_bound_np[: len(slots)]  # vLLM pads this array.
        found = np.flatnonzero(bounds >= self._from_length.take(slots))
        if not len(found):
            return []
        prompt_lengths = self._states.prompt_len.np[slots[found]]
        columns = (found, slots[found], prompt_lengths, bounds[found] - prompt_lengths)
        return list(map(StepRequest, *(column.tolist() for column in columns)))


class RequestRows:
    """The rows of some requests in a step's logits: `rows_each` for each request, in order.

    With speculation, a request has a row for its next token and one more for each draft. Only the device
    knows how many drafts that is, and the host must know every tensor's shape. So each request gets as many
    as it could have, and one with fewer repeats its last row.
    """

    def __init__(self, step: Step, requests: Sequence[StepRequest]) -> None:
        self._step = step
        self.requests = requests
        ctx = step.ctx
        table = [
            (each.batch_index, each.slot, each.prompt_length, draft)
            for each in requests
            for draft in range(step.rows_each)
        ]
        batch_indices, self._slots, self.prompt_lengths, drafts = upload(table, ctx.pos.device).T.contiguous()
        self.indices = batch_indices
        if step.rows_each > 1:
            # For each row of the logits, the index of its request in the batch.
            owners = (ctx.expanded_local_pos == 0).cumsum(dim=0) - 1
            unclamped = torch.searchsorted(owners, batch_indices) + drafts
            self.indices = unclamped.minimum(torch.searchsorted(owners, batch_indices, right=True) - 1)
            self._originals = torch.arange(len(table), device=drafts.device) - (unclamped - self.indices)
        self.lengths = ctx.pos[self.indices].long() + 1
        self.output_lengths = self.lengths - self.prompt_lengths

    def spread(self, values: Iterable[T]) -> list[T]:
        """Repeat each request's value for each of its rows."""
        return [value for value in values for _ in range(self._step.rows_each)]

    def write(self, logits: torch.Tensor, edited: torch.Tensor) -> None:
        """Put an edited copy of these rows back into the logits."""
        if self._step.rows_each > 1:
            # Unequal copies of a row would race, and tensor-parallel ranks could then disagree.
            edited = edited[self._originals]
        logits[self.indices] = edited

    def without_drafts(self, values: torch.Tensor) -> torch.Tensor:
        """Of a value for each row, keep that of each request's first, whose history is all committed."""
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
    """Leave each of these rows just its token, even if that was forbidden. -1 leaves the row alone.

    The host doesn't know which rows are forced, and vLLM has reserved no memory for a copy of them. So one
    number is added to each whole row in place, -inf or 0, and then the token's own logit is put back.
    """
    is_forced, columns = tokens != PADDING, tokens.clamp(min=0)
    kept = logits[indices, columns]
    added = torch.where(is_forced, -torch.inf, 0.0)
    logits.index_add_(0, indices, added[:, None].expand(-1, logits.shape[1]))
    logits[indices, columns] = kept.masked_fill(is_forced, 0.0)


class Readback:
    """A copy of a tensor to the host, for which nothing waits."""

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
        """The tensor's values. Call this only once the copy has arrived."""
        return self._copy.tolist()
