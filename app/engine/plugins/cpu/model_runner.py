"""Carries out the scheduler's steps on the CPU: a forward pass, then sampling."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput, SamplingMaskLists
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.cpu.logits_processors import CPULogitBiasState, LogitsContext, LogitsProcRequestState
from vllm.v1.worker.cpu.logprob import compute_topk_scores
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.cpu.states import CPURequestState
from vllm.v1.worker.gpu.sample.logits_processor import build_custom_logits_processors

from app.engine.plugins.cpu.networks import Network, Segment, VisionEncoder


@dataclass(frozen=True)
class SampledTokens:
    token_ids: list[int]
    logprobs: LogprobsTensors | None
    masks: SamplingMaskLists | None


class Sampler(CPUSampler):
    """vLLM's CPU sampler, with custom logits processors and the GPU sampler's way with seeds and biases."""

    def __init__(self, config: VllmConfig, states: CPURequestState) -> None:
        mode = config.model_config.logprobs_mode
        super().__init__(config, states.max_num_reqs, states.vocab_size, states.device, states, mode)
        self.return_sampling_mask = config.model_config.return_sampling_mask
        self._custom = build_custom_logits_processors(
            config, _as_on_gpu(states), False, config.model_config.logits_processors or ()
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
        scored = processed if self.logprobs_mode.startswith("processed") else logits
        masks = _masks(processed) if self.return_sampling_mask else None
        return SampledTokens(token_ids.tolist(), self._logprobs(scored, token_ids, rows), masks)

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

    @override
    def _sample_random(
        self,
        processed_logits: torch.Tensor,
        expanded_idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        pos: torch.Tensor,
        top_k: torch.Tensor | None,
        top_p: torch.Tensor | None,
        use_fused_sampler: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits = apply_top_k_top_p_pytorch(processed_logits, top_k, top_p, allow_cpu_sync=True)
        slots, positions = idx_mapping_np, pos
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


def _masks(processed: torch.Tensor) -> SamplingMaskLists:
    """For each row of processed logits, the tokens that could be drawn."""
    kept = processed.isfinite().numpy()
    offsets = np.concatenate(([0], kept.sum(axis=1).cumsum()))
    return SamplingMaskLists(kept.nonzero()[1].astype(np.int32), offsets)


def _apply_grammar(row: torch.Tensor, bitmask: np.ndarray) -> None:
    """Forbid the tokens whose bits are clear in a grammar's mask."""
    allowed = np.unpackbits(bitmask.view(np.uint8), count=len(row), bitorder="little")
    row.masked_fill_(torch.from_numpy(allowed == 0), -torch.inf)


def _as_on_gpu(states: CPURequestState) -> Any:
    """The request state as custom logits processors see it on a GPU worker."""
    tensors = {
        name: SimpleNamespace(gpu=getattr(states, name), np=getattr(states, name).numpy())
        for name in ("all_token_ids", "prompt_len", "prefill_len", "total_len")
    }
    return SimpleNamespace(
        device=states.device, max_num_reqs=states.max_num_reqs, vocab_size=states.vocab_size, **tensors
    )


@dataclass
class _Request:
    """What the runner keeps for a request between steps."""

    slot: int
    params: SamplingParams
    blocks: list[int]
    num_computed: int
    scored: range
    """The prompt positions whose logits give prompt logprobs."""
    features: list[MultiModalFeatureSpec]
    prompt_logprobs: list[LogprobsTensors] = field(default_factory=list)


class ModelRunner:
    """Keeps the state of the running requests, and takes each step through the network and the sampler."""

    def __init__(self, config: VllmConfig, network: Network, encoder: VisionEncoder) -> None:
        self._network = network
        self._encoder = encoder
        self._states = CPURequestState(
            config.scheduler_config.max_num_seqs,
            config.model_config.max_model_len,
            config.scheduler_config.max_num_batched_tokens,
            config.model_config.get_vocab_size(),
            torch.device("cpu"),
        )
        self._sampler = Sampler(config, self._states)
        self._requests: dict[str, _Request] = {}
        self._scheduled: list[str] = []
        self._next_logits: dict[str, torch.Tensor] = {}

    def execute(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        """Run a step's forward pass. Returns None when `sample` must follow, as vLLM's workers do."""
        self._update_requests(step)
        self._encode_images(step)
        self._scheduled = list(step.num_scheduled_tokens)
        if not self._scheduled:
            return ModelRunnerOutput(req_ids=[])
        segments = [self._segment(*scheduled) for scheduled in step.num_scheduled_tokens.items()]
        for segment, logits in zip(segments, self._network.forward(segments), strict=True):
            request = self._requests[segment.request_id]
            self._score_prompt(request, segment, logits)
            if segment.end == self._states.total_len[request.slot]:
                self._next_logits[segment.request_id] = logits[-1].float()
        return None

    def sample(self, grammar: GrammarOutput | None) -> ModelRunnerOutput:
        """Sample a token for each request whose prompt the last forward pass has finished."""
        logits, self._next_logits = self._next_logits, {}
        output = ModelRunnerOutput(self._scheduled, [[] for _ in self._scheduled])
        if not logits:
            return output
        if grammar is not None:
            for request_id, bitmask in zip(
                grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=True
            ):
                if request_id in logits:
                    _apply_grammar(logits[request_id], bitmask)
        slots = [self._requests[request_id].slot for request_id in logits]
        samples = self._sampler.draw(torch.stack(list(logits.values())), slots)
        for request_id, token_id in zip(logits, samples.token_ids, strict=True):
            self._commit(request_id, token_id, output)
        first_rows = [0, *accumulate(map(len, output.sampled_token_ids))]
        if samples.logprobs is not None:
            output.logprobs = samples.logprobs.tolists(first_rows)
        if samples.masks is not None:
            output.sampling_masks = samples.masks._replace(cu_num_generated_tokens=first_rows)
        return output

    def _update_requests(self, step: SchedulerOutput) -> None:
        # A preempted request comes back as a new one, with its output so far among the tokens to prefill.
        for request_id in step.finished_req_ids | (step.preempted_req_ids or set()):
            self._remove(request_id)
        for new in step.scheduled_new_reqs:
            self._add(new)
        if step.scheduled_new_reqs:
            self._sampler.apply_staged_writes()
        old = step.scheduled_cached_reqs
        for request_id, blocks, num_computed in zip(
            old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True
        ):
            request = self._requests[request_id]
            if blocks:
                request.blocks += blocks[0]
            request.num_computed = num_computed

    def _encode_images(self, step: SchedulerOutput) -> None:
        self._encoder.free(step.free_encoder_mm_hashes)
        for request_id, indices in step.scheduled_encoder_inputs.items():
            for index in indices:
                self._encoder.encode(self._requests[request_id].features[index])

    def _remove(self, request_id: str) -> None:
        self._requests.pop(request_id, None)
        self._states.remove_request(request_id)
        self._network.forget(request_id)

    def _add(self, new: NewRequestData) -> None:
        self._remove(new.req_id)
        params, token_ids = new.sampling_params, new.prefill_token_ids
        assert params and params.max_tokens is not None
        self._states.add_request(
            new.req_id, new.prompt_len, token_ids, new.num_computed_tokens, params.max_tokens
        )
        slot = self._states.req_id_to_index[new.req_id]
        self._sampler.add_request(slot, params)
        # Prompt logprobs go out with the first token, so a request that has one is done with them.
        scored = range(0)
        if params.prompt_logprobs is not None and len(token_ids) == new.prompt_len:
            scored = range(params.prompt_logprob_start or 0, new.prompt_len - 1)
        self._requests[new.req_id] = _Request(
            slot, params, list(new.block_ids[0]), new.num_computed_tokens, scored, new.mm_features
        )

    def _segment(self, request_id: str, num_tokens: int) -> Segment:
        request = self._requests[request_id]
        start = request.num_computed
        token_ids = self._states.all_token_ids[request.slot, start : start + num_tokens].long()
        num_logits = num_tokens if start < request.scored.stop else 1
        media = self._encoder.rows(request.features, start, start + num_tokens)
        return Segment(request_id, token_ids, start, request.blocks, num_logits, media)

    def _score_prompt(self, request: _Request, segment: Segment, logits: torch.Tensor) -> None:
        first, last = max(segment.start, request.scored.start), min(segment.end, request.scored.stop)
        if first >= last:
            return
        count = request.params.prompt_logprobs
        assert count is not None
        if count == -1:
            count = logits.shape[1]
        scores = compute_topk_scores(
            logits[first - segment.start : last - segment.start],
            count,
            self._states.all_token_ids[request.slot, first + 1 : last + 1],
            logits_mode=self._sampler.logprobs_mode.endswith("logits"),
        )
        request.prompt_logprobs.append(scores)

    def _commit(self, request_id: str, token_id: int, output: ModelRunnerOutput) -> None:
        request = self._requests[request_id]
        self._states.all_token_ids[request.slot, self._states.total_len[request.slot]] = token_id
        self._states.total_len[request.slot] += 1
        output.sampled_token_ids[self._scheduled.index(request_id)].append(token_id)
        if request.prompt_logprobs:
            output.prompt_logprobs_dict[request_id] = LogprobsTensors.cat(request.prompt_logprobs)
            request.prompt_logprobs = []
