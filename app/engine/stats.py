"""Feeds vLLM's own Prometheus logger, so that its metrics keep their names, labels and buckets."""

import asyncio
import time
from bisect import bisect_left
from collections import Counter
from itertools import groupby

from prometheus_client import Gauge
from vllm.config import VllmConfig
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import PromptTokenStats, SchedulerStats

from app.engine.tracing import Tracer
from app.engine.track import Track

# A scrape flushes the process that answers it. Other front-ends can only be waited for.
_FLUSH_SECONDS, _SHARED_FLUSH_SECONDS = 1.0, 0.05
_BEFORE_ANY_STEP = 1e-9

# The arguments of `Stats.step`.
_Noted = tuple[EngineCoreOutputs, int, list[float]]


class _StepGauge(Gauge):
    """Each step's figures go to one front-end. The latest step must win, not the latest process to write."""

    step_time = _BEFORE_ANY_STEP

    def set(self, value: float) -> None:
        self._value.set(float(value), timestamp=_StepGauge.step_time)


class _Logger(PrometheusStatLogger):
    _gauge_cls = _StepGauge


class Stats:
    """Made once, so that counters run on through the engine's restarts.

    Steps are only noted as they pass. Recording many together, with warm caches, costs a fraction.
    """

    def __init__(self, config: VllmConfig, engines: list[int], front_ends: int) -> None:
        self._logger = _Logger(config, engines)
        self._logger.log_engine_initialized()
        self._engines = engines
        self._delay = _FLUSH_SECONDS if front_ends == 1 else _SHARED_FLUSH_SECONDS
        self._steps: list[_Noted] = []
        self._begun: list[Track] = []
        self._finished: list[Track] = []
        self._timer: asyncio.TimerHandle | None = None
        endpoint = config.observability_config.otlp_traces_endpoint
        self._tracer = Tracer(endpoint) if endpoint else None

    def begin(self, track: Track, output: EngineCoreOutput, step: EngineCoreOutputs) -> None:
        track.engine, track.first_token_at = step.engine_index, step.timestamp
        track.first_token_latency = time.time() - track.order.arrival
        if prefill := output.prefill_stats:
            track.cached_tokens = prefill.num_cached_tokens
        self._begun.append(track)

    def note_events(self, track: Track, output: EngineCoreOutput) -> None:
        for event in output.events:
            if event.type is EngineCoreEventType.QUEUED:
                track.queued_at = event.timestamp
            elif event.type is EngineCoreEventType.PREEMPTED:
                track.preemptions += 1
            elif not track.scheduled_at:
                track.scheduled_at = event.timestamp

    def step(self, step: EngineCoreOutputs, tokens: int, earlier: list[float]) -> None:
        """`earlier` has, for each output that isn't a sequence's first, the time of the one before it."""
        # Only first outputs are read again, and the rest would be a second's worth of memory.
        if len(earlier) < len(step.outputs):
            step.outputs = [output for output in step.outputs if output.prefill_stats]
        else:
            step.outputs = []
        self._steps.append((step, tokens, earlier))
        self._flush_soon()

    def finish(self, track: Track, reason: FinishReason) -> None:
        track.finish_reason, track.latency = reason, time.time() - track.order.arrival
        self._finished.append(track)
        self._flush_soon()
        if self._tracer:
            self._tracer.record(track)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        for engine, steps in groupby(self._steps, lambda noted: noted[0].engine_index):
            self._record_steps(engine, list(steps))
        for track in self._begun:
            self._logger.histogram_time_to_first_token[track.engine].observe(track.first_token_latency)
        for track in self._finished:
            self._record_finished(track)
        self._steps, self._begun, self._finished = [], [], []

    def clear_gauges(self) -> None:
        self.flush()
        _StepGauge.step_time = _BEFORE_ANY_STEP
        for engine in self._engines:
            self._logger.record(SchedulerStats(), None, engine_idx=engine)

    def _flush_soon(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._delay, self.flush)

    def _record_steps(self, engine: int, steps: list[_Noted]) -> None:
        log, prompts = self._logger, PromptTokenStats()
        latest = next((step for step, _, _ in reversed(steps) if step.scheduler_stats), None)
        for step, tokens, earlier in steps:
            computed = prompts.computed
            for output in step.outputs:
                prompts.update_from_output(output.prefill_stats)
            if tokens:
                log.histogram_iteration_tokens[engine].observe(prompts.computed - computed + tokens)
            if step is latest or _has_counts(step.scheduler_stats):
                _StepGauge.step_time = step.timestamp
                log.record(step.scheduler_stats, None, engine_idx=engine)
            self._record_gaps(engine, step.timestamp, earlier)
        log.counter_generation_tokens[engine].inc(sum(tokens for _, tokens, _ in steps))
        log.counter_prompt_tokens[engine].inc(prompts.total)
        log.counter_prompt_tokens_cached[engine].inc(prompts.cached_tokens)
        for source in prompts.ALL_SOURCES:
            log.counter_prompt_tokens_by_source[source][engine].inc(prompts.get_by_source(source))

    def _record_gaps(self, engine: int, now: float, earlier: list[float]) -> None:
        """Sequences that shared both steps share the gap, and the library has no weighted `observe`."""
        histogram = self._logger.histogram_inter_token_latency[engine]
        for before, count in Counter(earlier).items():
            histogram._sum.inc((now - before) * count)
            histogram._buckets[bisect_left(histogram._upper_bounds, now - before)].inc(count)

    def _record_finished(self, track: Track) -> None:
        log, engine, order, siblings = self._logger, track.engine, track.order, track.siblings
        log.counter_request_success[track.finish_reason][engine].inc()
        if not track.first_token_at:
            return
        for histogram, value in (
            (log.histogram_e2e_time_request, track.latency),
            (log.histogram_queue_time_request, track.queue_time),
            (log.histogram_prefill_time_request, track.prefill_time),
            (log.histogram_decode_time_request, track.decode_time),
            (log.histogram_inference_time_request, track.prefill_time + track.decode_time),
            (log.histogram_request_time_per_output_token, track.decode_time / max(track.tokens - 1, 1)),
            (log.histogram_request_num_preemptions, track.preemptions),
            (log.histogram_num_prompt_tokens_request, len(order.prompt)),
            (log.histogram_prefill_kv_computed_request, len(order.prompt) - track.cached_tokens),
            (log.histogram_num_generation_tokens_request, track.tokens),
            (log.histogram_max_tokens_request, order.max_tokens),
        ):
            histogram[engine].observe(value)
        siblings.unfinished -= 1
        siblings.most_tokens = max(siblings.most_tokens, track.tokens)
        if not siblings.unfinished:
            log.histogram_n_request[engine].observe(order.n)
            log.histogram_max_num_generation_tokens_request[engine].observe(siblings.most_tokens)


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
