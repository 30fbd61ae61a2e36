"""What a front-end records of each sequence and step, for vLLM's metrics and traces.

The figures go to vLLM's own Prometheus logger, so that its metrics keep their names, labels and buckets.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import Struct
from prometheus_client import Gauge
from vllm.config import VllmConfig
from vllm.tracing import SpanAttributes, SpanKind, extract_trace_context, init_tracer, instrument_manual
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, FinishReason
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import PrefillStats, PromptTokenStats, SchedulerStats

from app.engine.engine_request import EngineRequest, Receiver, Snapshot
from app.metrics import observe_all

# A scrape flushes the process that answers it. It can't flush other front-ends, so those flush often.
_FLUSH_SECONDS = 1.0
_SHARED_FLUSH_SECONDS = 0.05
_BEFORE_ANY_STEP = 1e-9


@dataclass(slots=True)
class ParentRequest:
    """What the `n` sequences of one request share, for the metrics that describe them together."""

    unfinished: int
    max_tokens_generated: int = 0


@dataclass(slots=True, eq=False)
class SequenceState:
    """A sequence that is in the engine, with its counts and times. It moves on to the next launch."""

    id: str
    request: EngineRequest
    receiver: Receiver
    parent: ParentRequest
    # Which engine runs it, under data parallelism.
    engine_index: int
    # Which of the request's `n` it is.
    index: int = 0
    tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    # On the engine's monotonic clock; 0 until it has happened.
    queued_at: float = 0.0
    scheduled_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    # On the front-end's wall clock, from the request's arrival.
    first_token_latency: float = 0.0
    latency: float = 0.0
    finish_reason: int | None = None

    def snapshot(self) -> Snapshot:
        return Snapshot(self.id, self.request, self.index, self.receiver.output())

    @property
    def queue_time(self) -> float:
        return self.scheduled_at - self.queued_at

    @property
    def prefill_time(self) -> float:
        return self.first_token_at - self.scheduled_at

    @property
    def decode_time(self) -> float:
        return self.last_token_at - self.first_token_at

    @property
    def inference_time(self) -> float:
        return self.last_token_at - self.scheduled_at

    @property
    def time_per_token(self) -> float:
        return self.decode_time / max(self.tokens - 1, 1)

    @property
    def computed_tokens(self) -> int:
        """How many of the prompt's tokens were not in the cache."""
        return len(self.request.prompt) - self.cached_tokens


class StepRecord(Struct):
    """What the metrics need of one engine step."""

    engine_index: int
    timestamp: float
    scheduler_stats: SchedulerStats | None
    tokens: int = 0
    prefills: list[PrefillStats] = []
    # For each output that isn't its sequence's first, the time of the one before it.
    previous_output_times: list[float] = []


_Note = TypeVar("_Note", StepRecord, SequenceState)


class Stats:
    """Collects a front-end's figures for vLLM's metrics. It is made once, so counters outlive restarts.

    The `note_` methods run as tokens pass, and only write things down. `flush` later records many steps
    together, with warm processor caches, which saves 9% of a chat token's CPU time.
    """

    def __init__(self, config: VllmConfig, engines: list[int], front_ends: int) -> None:
        self._logger: Any = _StatLogger(config, engines)
        self._logger.log_engine_initialized()
        self._engines = engines
        self._delay = _FLUSH_SECONDS if front_ends == 1 else _SHARED_FLUSH_SECONDS
        self._steps: list[StepRecord] = []
        self._begun: list[SequenceState] = []
        self._finished: list[SequenceState] = []
        self._timer: asyncio.TimerHandle | None = None
        self._is_muted = False
        endpoint = config.observability_config.otlp_traces_endpoint
        self._tracer = _Tracer(endpoint) if endpoint else None

    def note_output(self, sequence: SequenceState, output: EngineCoreOutput, step: StepRecord) -> None:
        count = len(output.new_token_ids)
        step.tokens += count
        sequence.tokens += count
        if output.events:
            _note_events(sequence, output)
        if sequence.first_token_at:
            step.previous_output_times.append(sequence.last_token_at)
        else:
            self._note_first_output(sequence, output, step)
        sequence.last_token_at = step.timestamp

    def note_step(self, step: StepRecord) -> None:
        self._steps.append(step)
        self._flush_soon()

    def note_finish(self, sequence: SequenceState, reason: FinishReason) -> None:
        sequence.finish_reason = reason
        sequence.latency = time.time() - sequence.request.arrival
        self._finished.append(sequence)
        self._flush_soon()
        if self._tracer and not self._is_muted:
            self._tracer.record(sequence)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._is_muted:
            self._record_notes()
        self._steps, self._begun, self._finished = [], [], []

    def mute(self, is_muted: bool) -> None:
        """Stop or resume recording. What is noted meanwhile, as in a trial, is discarded."""
        self.flush()
        self._is_muted = is_muted

    def clear_gauges(self) -> None:
        """Set the scheduler's gauges to zero, for an engine that is gone."""
        self.flush()
        _StepGauge.step_time = _BEFORE_ANY_STEP
        for engine in self._engines:
            self._logger.record(SchedulerStats(), None, engine_idx=engine)

    def _note_first_output(self, sequence: SequenceState, output: EngineCoreOutput, step: StepRecord) -> None:
        sequence.engine_index = step.engine_index
        sequence.first_token_at = step.timestamp
        sequence.first_token_latency = time.time() - sequence.request.arrival
        if output.prefill_stats:
            sequence.cached_tokens = output.prefill_stats.num_cached_tokens
        self._begun.append(sequence)

    def _flush_soon(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._delay, self.flush)

    def _record_notes(self) -> None:
        for engine, steps in _by_engine(self._steps):
            self._record_steps(engine, steps)
        for engine, begun in _by_engine(self._begun):
            latencies = [sequence.first_token_latency for sequence in begun]
            observe_all(self._logger.histogram_time_to_first_token[engine], latencies)
        for engine, finished in _by_engine(self._finished):
            for reason, count in Counter(sequence.finish_reason for sequence in finished).items():
                self._logger.counter_request_success[reason][engine].inc(count)
            if with_tokens := [sequence for sequence in finished if sequence.first_token_at]:
                self._record_finished(engine, with_tokens)

    def _record_steps(self, engine: int, steps: list[StepRecord]) -> None:
        log = self._logger
        prompts = PromptTokenStats()
        latest = next((step for step in reversed(steps) if step.scheduler_stats), None)
        step_sizes = []
        for step in steps:
            computed_before = prompts.computed
            for prefill in step.prefills:
                prompts.update_from_output(prefill)
            if step.tokens or step.prefills:
                step_sizes.append(prompts.computed - computed_before + step.tokens)
            if step is latest or _has_counts(step.scheduler_stats):
                _StepGauge.step_time = step.timestamp
                log.record(step.scheduler_stats, None, engine_idx=engine)
        gaps = [step.timestamp - previous for step in steps for previous in step.previous_output_times]
        observe_all(log.histogram_inter_token_latency[engine], gaps)
        observe_all(log.histogram_iteration_tokens[engine], step_sizes)
        log.counter_generation_tokens[engine].inc(sum(step.tokens for step in steps))
        if prompts.total:
            self._record_prompts(engine, prompts)

    def _record_prompts(self, engine: int, prompts: PromptTokenStats) -> None:
        log = self._logger
        log.counter_prompt_tokens[engine].inc(prompts.total)
        log.counter_prompt_tokens_cached[engine].inc(prompts.cached_tokens)
        for source in prompts.ALL_SOURCES:
            log.counter_prompt_tokens_by_source[source][engine].inc(prompts.get_by_source(source))

    def _record_finished(self, engine: int, finished: list[SequenceState]) -> None:
        log = self._logger
        # Each of these stands for its request, in the metrics that describe a request's sequences together.
        last_of_request = []
        for sequence in finished:
            parent = sequence.parent
            parent.unfinished -= 1
            parent.max_tokens_generated = max(parent.max_tokens_generated, sequence.tokens)
            if not parent.unfinished:
                last_of_request.append(sequence)
        for histogram, values in (
            (log.histogram_e2e_time_request, [each.latency for each in finished]),
            (log.histogram_queue_time_request, [each.queue_time for each in finished]),
            (log.histogram_prefill_time_request, [each.prefill_time for each in finished]),
            (log.histogram_decode_time_request, [each.decode_time for each in finished]),
            (log.histogram_inference_time_request, [each.inference_time for each in finished]),
            (log.histogram_request_time_per_output_token, [each.time_per_token for each in finished]),
            (log.histogram_request_num_preemptions, [each.preemptions for each in finished]),
            (log.histogram_num_prompt_tokens_request, [len(each.request.prompt) for each in finished]),
            (log.histogram_prefill_kv_computed_request, [each.computed_tokens for each in finished]),
            (log.histogram_num_generation_tokens_request, [each.tokens for each in finished]),
            (log.histogram_max_tokens_request, [each.request.max_tokens for each in finished]),
            (log.histogram_n_request, [each.request.n for each in last_of_request]),
            (
                log.histogram_max_num_generation_tokens_request,
                [each.parent.max_tokens_generated for each in last_of_request],
            ),
        ):
            observe_all(histogram[engine], values)


class _StepGauge(Gauge):
    """A gauge whose value is dated by the engine's step, not by the moment at which it is set.

    Each step's figures go to one front-end, and a scrape takes the newest value among all front-ends.
    That must be the latest step's, whichever process happened to flush last.
    """

    step_time = _BEFORE_ANY_STEP

    def set(self, value: float) -> None:
        self._value.set(float(value), timestamp=_StepGauge.step_time)


class _StatLogger(PrometheusStatLogger):
    """vLLM's Prometheus logger, with our gauges."""

    _gauge_cls = _StepGauge


class _Tracer:
    """Writes the `llm_request` span of vLLM's front-end, under the client's `traceparent`."""

    def __init__(self, endpoint: str) -> None:
        init_tracer("vllm.llm_engine", endpoint)

    def record(self, sequence: SequenceState) -> None:
        request = sequence.request
        attributes = {
            SpanAttributes.GEN_AI_REQUEST_ID: request.request_id,
            SpanAttributes.GEN_AI_REQUEST_N: request.n,
            SpanAttributes.GEN_AI_REQUEST_MAX_TOKENS: request.max_tokens,
            SpanAttributes.GEN_AI_REQUEST_TOP_P: request.sampling.top_p,
            SpanAttributes.GEN_AI_REQUEST_TEMPERATURE: request.sampling.temperature,
            SpanAttributes.GEN_AI_USAGE_PROMPT_TOKENS: len(request.prompt),
            SpanAttributes.GEN_AI_USAGE_COMPLETION_TOKENS: sequence.tokens,
            SpanAttributes.GEN_AI_LATENCY_E2E: sequence.latency,
            SpanAttributes.GEN_AI_LATENCY_TIME_TO_FIRST_TOKEN: sequence.first_token_latency,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_QUEUE: sequence.queue_time,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_MODEL_PREFILL: sequence.prefill_time,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_MODEL_DECODE: sequence.decode_time,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_MODEL_INFERENCE: sequence.prefill_time
            + sequence.decode_time,
        }
        instrument_manual(
            span_name="llm_request",
            start_time=int(request.arrival * 1e9),
            attributes={name: value for name, value in attributes.items() if value is not None},
            context=extract_trace_context(request.trace_headers),
            kind=SpanKind.SERVER,
        )


def _by_engine(notes: list[_Note]) -> Iterable[tuple[int, list[_Note]]]:
    groups = defaultdict(list)
    for note in notes:
        groups[note.engine_index].append(note)
    return groups.items()


def _note_events(sequence: SequenceState, output: EngineCoreOutput) -> None:
    for event in output.events or ():
        if event.type is EngineCoreEventType.QUEUED:
            # A resumed sequence is queued a second time.
            sequence.queued_at = sequence.queued_at or event.timestamp
        elif event.type is EngineCoreEventType.PREEMPTED:
            sequence.preemptions += 1
        elif not sequence.scheduled_at:
            sequence.scheduled_at = event.timestamp


def _has_counts(stats: SchedulerStats | None) -> bool:
    """Whether a step adds to any counter. Of the gauges, only the latest values matter."""
    return stats is not None and bool(
        stats.prefix_cache_stats.queries
        or stats.num_preempted_reqs
        or stats.spec_decoding_stats
        or stats.connector_prefix_cache_stats
        or stats.kv_connector_stats
        or stats.ec_connector_stats
        or stats.perf_stats
        or stats.kv_cache_eviction_events
    )
