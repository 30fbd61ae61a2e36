"""Prefrontal's own metrics, and the page that shows them beside vLLM's. No label holds a client's text."""

import os
from collections.abc import Iterable

from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

disable_created_metrics()

HTTP_REQUESTS = Counter("prefrontal_http_requests", "Requests answered.", ["route", "status"])
REJECTIONS = Counter("prefrontal_rejections", "Requests refused before they ran.", ["reason"])
FAILURES = Counter("prefrontal_failed_generations", "Generations that failed after they began.", ["reason"])
ADJUSTMENTS = Counter("prefrontal_adjustments", "Request fields that were clamped or left out.", ["field"])
USAGE = Counter("prefrontal_usage_tokens", "Prompt and completion tokens, by key name.", ["key", "kind"])
REASONING_TOKENS = Counter("prefrontal_reasoning_tokens", "Tokens of reasoning.")
BUDGET_HITS = Counter("prefrontal_thinking_budget_hits", "Choices whose reasoning ran to its limit.")
CONTENT_FALLBACKS = Counter("prefrontal_content_fallbacks", "Choices answered from their reasoning.")
TOOL_CALLS = Counter("prefrontal_tool_calls", "Tool calls delivered.")
MALFORMED_CALLS = Counter("prefrontal_malformed_calls", "Tool calls that had to be mended.")
PROCESSOR_SECONDS = Counter("prefrontal_processor_seconds", "Time in logits processors.", ["processor"])
DROPPED_CLIENTS = Counter("prefrontal_dropped_clients", "Connections closed because the client stalled.")
ENGINE_RESTARTS = Counter("prefrontal_engine_restarts", "Times the engine was started again.")
LOOP_LAG = Histogram(
    "prefrontal_event_loop_lag_seconds",
    "How late the event loop ran a timer.",
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5),
)


class _Page:
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def render_metrics(ready: bool, sequences: int, preparing: int) -> bytes:
    """`preparing` sequences have not reached the engine yet, and routers must count them as waiting."""
    registry = REGISTRY
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        registry = CollectorRegistry()
        MultiProcessCollector(registry)
    families = list(registry.collect())
    for family in families:
        if family.name == "vllm:num_requests_waiting" and family.samples:
            first = family.samples[0]
            family.samples[0] = first._replace(value=first.value + preparing)
    families += [
        GaugeMetricFamily("prefrontal_ready", "1 while the model can serve.", ready),
        GaugeMetricFamily("prefrontal_open_sequences", "Sequences admitted and not finished.", sequences),
    ]
    return generate_latest(_Page(families))
