"""vLLM's CPU sampler, with plain PyTorch in place of the kernels that the GPU wheel lacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.cpu.logits_processors import CPULogitBiasState, LogitsContext, LogitsProcRequestState
from vllm.v1.worker.cpu.logprob import compute_topk_scores
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.cpu.states import CPURequestState
from vllm.v1.worker.gpu.sample.logits_processor import build_custom_logits_processors


@dataclass(frozen=True)
class SampledTokens:
    token_ids: list[int]
    logprobs: LogprobsTensors | None


class Sampler(CPUSampler):
    def __init__(self, config: VllmConfig, states: CPURequestState) -> None:
        mode = config.model_config.logprobs_mode
        super().__init__(config, states.max_num_reqs, states.vocab_size, states.device, states, mode)
        self._custom = build_custom_logits_processors(
            config, as_on_gpu(states), False, config.model_config.logits_processors or ()
        )
        bias = _LogitBias(config, LogitsProcRequestState.from_request_state(states))
        self.logits_processors: list[Any] = [bias, *self.logits_processors[1:], *self._custom]

    def apply_staged_writes(self) -> None:
        for processor in self._custom:
            processor.apply_staged_writes()

    def draw(self, logits: torch.Tensor, slots: Sequence[int]) -> SampledTokens:
        """Sample the next token of each slot from its row of logits."""
        rows = torch.tensor(slots)
        lengths = self.req_states.total_len[rows].long()
        token_ids, processed = self.sample(
            logits,
            expanded_idx_mapping=rows,
            idx_mapping=rows,
            idx_mapping_np=rows.numpy(),
            pos=lengths - 1,
            input_ids=self.req_states.all_token_ids[rows, lengths - 1],
            expanded_local_pos=torch.zeros_like(rows),
            seq_lens_upper_bound_np=lengths.numpy(),
        )
        scored = processed if self.logprobs_mode in PROCESSED_LOGPROBS_MODES else logits
        return SampledTokens(token_ids.tolist(), self._logprobs(scored, token_ids, rows))

    def _logprobs(
        self, logits: torch.Tensor, token_ids: torch.Tensor, rows: torch.Tensor
    ) -> LogprobsTensors | None:
        widths = self.get_logprobs_dims(rows.numpy())
        if widths is None:
            return None
        return compute_topk_scores(
            logits,
            widths[0],
            token_ids,
            num_per_req_token_ids=self.logprob_token_ids_state.num_token_ids,
            per_req_token_ids=self.logprob_token_ids_state.token_ids,
            expanded_idx_mapping=rows,
            max_per_req_token_ids=widths[1],
            logits_mode=self.logprobs_mode.endswith("logits"),
        )

    def _sample_random(
        self,
        logits: torch.Tensor,
        rows: torch.Tensor,
        slots: np.ndarray,
        positions: torch.Tensor,
        top_k: torch.Tensor | None,
        top_p: torch.Tensor | None,
        *_: Any,
        **__: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits = apply_top_k_top_p_pytorch(logits, top_k, top_p, allow_cpu_sync=True)
        token_ids = logits.argmax(dim=-1)
        states = self.sampling_states
        for row in np.flatnonzero(states.temperature_np[slots]):
            # Noise depends on seed and position alone, so neither batching nor preemption changes it.
            generator = np.random.default_rng([int(states.seeds_np[slots[row]]) % 2**64, int(positions[row])])
            waits = torch.from_numpy(generator.standard_exponential(logits.shape[1]))
            token_ids[row] = (logits[row] - waits.log()).argmax()
        return token_ids, logits


class _LogitBias(CPULogitBiasState):
    """Allowed ids, `logit_bias` and `min_tokens`, in the order of the GPU's kernel."""

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        for row, slot, position in zip(logits, ctx.idx_mapping_np, ctx.pos.tolist(), strict=True):
            if count := self.num_allowed_token_ids_np[slot]:
                allowed = self.allowed_token_ids[slot, :count]
                kept = row[allowed]
                row.fill_(-torch.inf)[allowed] = kept
            if count := self.num_logit_bias_np[slot]:
                row[self.logit_bias_token_ids[slot, :count]] += self.logit_bias[slot, :count]
            if position + 1 < self.min_lens_np[slot]:
                self._forbid_stopping(row, slot)
        return logits

    def _forbid_stopping(self, row: torch.Tensor, slot: int) -> None:
        stops = self.stop_token_ids[slot, : self.num_stop_token_ids_np[slot]]
        kept = row[stops]
        row[stops] = -torch.inf
        if self.restore_when_all_masked_np[slot] and row.max() == -torch.inf:
            row[stops] = kept  # The grammar is complete and allows nothing else.


def apply_grammar(row: torch.Tensor, bitmask: np.ndarray) -> None:
    """A set bit allows its token."""
    allowed = np.unpackbits(bitmask.view(np.uint8), count=len(row), bitorder="little")
    row.masked_fill_(torch.from_numpy(allowed == 0), -torch.inf)


def as_on_gpu(states: CPURequestState) -> SimpleNamespace:
    """The request state as custom logits processors see it on a GPU worker."""
    tensors = {
        name: SimpleNamespace(gpu=getattr(states, name), np=getattr(states, name).numpy())
        for name in ("all_token_ids", "prompt_len", "prefill_len", "total_len")
    }
    return SimpleNamespace(
        device=states.device, max_num_reqs=states.max_num_reqs, vocab_size=states.vocab_size, **tensors
    )
