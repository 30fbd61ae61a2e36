"""Feeds vLLM's own Prometheus logger, so that its metrics keep their names, labels and buckets."""

import time
from bisect import bisect_left
from collections import Counter

from vllm.config import VllmConfig
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import FinishedRequestStats, IterationStats, SchedulerStats

from app.engine.tracing import Tracer
from app.engine.track import Track


class Stats:
    """Made once, so that counters run on through the engine's restarts."""

    def __init__(self, config: VllmConfig, engines: list[int]) -> None:
        self._logger = PrometheusStatLogger(config, engines)
        self._logger.log_engine_initialized()
        self._engines = engines
        endpoint = config.observability_config.otlp_traces_endpoint
        self._tracer = Tracer(endpoint) if endpoint else None

    def begin(self, track: Track, output: EngineCoreOutput, step: EngineCoreOutputs) -> None:
        track.engine = engine = step.engine_index
        track.first_token_at = step.timestamp
        track.first_token_latency = time.time() - track.order.arrival
        self._logger.histogram_time_to_first_token[engine].observe(track.first_token_latency)
        if prefill := output.prefill_stats:
            track.cached_tokens = prefill.num_cached_tokens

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
        iteration = None
        if step.outputs:
            iteration = IterationStats()
            iteration.num_generation_tokens = tokens
            if len(earlier) < len(step.outputs):
                for output in step.outputs:
                    if output.prefill_stats:
                        iteration.prompt_token_stats.update_from_output(output.prefill_stats)
        self._logger.record(step.scheduler_stats, iteration, engine_idx=step.engine_index)
        # Sequences that shared both steps share the gap, and the client library has no weighted `observe`.
        histogram = self._logger.histogram_inter_token_latency[step.engine_index]
        for before, count in Counter(earlier).items():
            gap = step.timestamp - before
            histogram._sum.inc(gap * count)
            histogram._buckets[bisect_left(histogram._upper_bounds, gap)].inc(count)

    def finish(self, track: Track, reason: FinishReason) -> None:
        done = _finished(track, reason)
        log, engine, order = self._logger, track.engine, track.order
        log.counter_request_success[reason][engine].inc()
        if self._tracer:
            self._tracer.record(track, done)
        if not track.first_token_at:
            return
        log.histogram_e2e_time_request[engine].observe(done.e2e_latency)
        log.histogram_queue_time_request[engine].observe(done.queued_time)
        log.histogram_prefill_time_request[engine].observe(done.prefill_time)
        log.histogram_decode_time_request[engine].observe(done.decode_time)
        log.histogram_inference_time_request[engine].observe(done.inference_time)
        log.histogram_request_time_per_output_token[engine].observe(done.mean_time_per_output_token)
        log.histogram_request_num_preemptions[engine].observe(track.preemptions)
        log.histogram_num_prompt_tokens_request[engine].observe(len(order.prompt))
        log.histogram_prefill_kv_computed_request[engine].observe(len(order.prompt) - track.cached_tokens)
        log.histogram_num_generation_tokens_request[engine].observe(track.tokens)
        log.histogram_max_tokens_request[engine].observe(order.max_tokens)
        siblings = track.siblings
        siblings.unfinished -= 1
        siblings.most_tokens = max(siblings.most_tokens, track.tokens)
        if not siblings.unfinished:
            log.histogram_n_request[engine].observe(order.n)
            log.histogram_max_num_generation_tokens_request[engine].observe(siblings.most_tokens)

    def clear_gauges(self) -> None:
        for engine in self._engines:
            self._logger.record(SchedulerStats(), None, engine_idx=engine)


def _finished(track: Track, reason: FinishReason) -> FinishedRequestStats:
    decode = track.last_token_at - track.first_token_at
    return FinishedRequestStats(
        finish_reason=reason,
        e2e_latency=time.time() - track.order.arrival,
        queued_time=track.scheduled_at - track.queued_at,
        prefill_time=track.first_token_at - track.scheduled_at,
        decode_time=decode,
        inference_time=track.last_token_at - track.scheduled_at,
        mean_time_per_output_token=decode / max(track.tokens - 1, 1),
    )
