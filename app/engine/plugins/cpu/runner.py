"""Carries out the scheduler's steps: a forward pass, then sampling."""

from dataclasses import dataclass, field
from itertools import accumulate

import torch
from vllm.config import VllmConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.cpu.logprob import compute_topk_scores
from vllm.v1.worker.cpu.states import CPURequestState

from app.engine.plugins.cpu.network import Network, Segment
from app.engine.plugins.cpu.sampler import Sampler, apply_grammar
from app.engine.plugins.cpu.vision import VisionEncoder


@dataclass
class _Request:
    slot: int
    params: SamplingParams
    blocks: list[int]
    num_computed: int
    scored: range
    """The prompt positions whose logits give prompt logprobs."""
    features: list[MultiModalFeatureSpec]
    prompt_logprobs: list[LogprobsTensors] = field(default_factory=list)


class Runner:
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
        """Returns None when `sample` must follow, as vLLM's workers do."""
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
        logits, self._next_logits = self._next_logits, {}
        output = ModelRunnerOutput(self._scheduled, [[] for _ in self._scheduled])
        if not logits:
            return output
        if grammar is not None:
            for request_id, bitmask in zip(
                grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=True
            ):
                if request_id in logits:
                    apply_grammar(logits[request_id], bitmask)
        slots = [self._requests[request_id].slot for request_id in logits]
        samples = self._sampler.draw(torch.stack(list(logits.values())), slots)
        for request_id, token_id in zip(logits, samples.token_ids, strict=True):
            self._commit(request_id, token_id, output)
        if samples.logprobs is not None:
            output.logprobs = samples.logprobs.tolists([0, *accumulate(map(len, output.sampled_token_ids))])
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
