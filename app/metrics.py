"""Prefrontal's own metrics, and the page that shows them beside vLLM's. No label holds a client's text."""

from functools import cache

from prometheus_client import Counter, Gauge, Histogram, Metric, disable_created_metrics

from app.http_metrics import HTTP_METRICS
from app.prometheus.page import Page
from parsers import Outcome

disable_created_metrics()

REJECTIONS = Counter("prefrontal_rejections", "Requests refused before they ran.", ["reason"])
FAILURES = Counter("prefrontal_failed_generations", "Generations that failed after they began.", ["reason"])
ADJUSTMENTS = Counter("prefrontal_adjustments", "Request fields clamped, relaxed or left out.", ["field"])
USAGE = Counter("prefrontal_usage_tokens", "Prompt and completion tokens, by key name.", ["key", "kind"])
REASONING_TOKENS = Counter("prefrontal_reasoning_tokens", "Tokens of reasoning.")
BUDGET_HITS = Counter("prefrontal_thinking_budget_hits", "Choices whose reasoning ran to its limit.")
CONTENT_FALLBACKS = Counter("prefrontal_content_fallbacks", "Choices answered from their reasoning.")
TOOL_CALLS = Counter("prefrontal_tool_calls", "Tool calls delivered.")
MALFORMED_CALLS = Counter("prefrontal_malformed_calls", "Tool calls that were repaired or broken.")
CALL_OUTCOMES = Counter("prefrontal_call_outcomes", "Tool calls by how they ended.", ["outcome"])
SCHEMA_ERRORS = Counter("prefrontal_schema_errors", "Finished values that missed their schema.", ["kind"])
PROCESSOR_SECONDS = Counter("prefrontal_processor_seconds", "Time in logits processors.", ["processor"])
DROPPED_CLIENTS = Counter("prefrontal_dropped_clients", "Connections closed because the client stalled.")
ENGINE_RESTARTS = Counter("prefrontal_engine_restarts", "Times the engine was started again.")
RESUMED_REQUESTS = Counter("prefrontal_resumed_requests", "Requests that went on in a restarted engine.")
QUARANTINED_REQUESTS = Counter("prefrontal_quarantined_requests", "Requests found to kill the engine.")
HELD_OFF_SENDERS = Counter("prefrontal_held_off_senders", "Times a key or an address was held off.")
LOOP_LAG = Histogram(
    "prefrontal_event_loop_lag_seconds",
    "How late the event loop ran a timer.",
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5),
)

# Each scrape fills these in. The mode gives each one series, however many front-ends there are.
Gauge("prefrontal_ready", "1 while the model can serve.", multiprocess_mode="max")
Gauge("prefrontal_open_sequences", "Sequences admitted and not finished.", multiprocess_mode="max")

_PAGE = Page()
_CALLS_BY_OUTCOME = {outcome: CALL_OUTCOMES.labels(outcome.value) for outcome in Outcome}


def count_call(outcome: Outcome) -> None:
    TOOL_CALLS.inc()
    _CALLS_BY_OUTCOME[outcome].inc()
    if outcome in (Outcome.REPAIRED, Outcome.BROKEN):
        MALFORMED_CALLS.inc()


@cache
def usage_counters(key_name: str) -> tuple[Counter, Counter]:
    """Those of the prompt's tokens and of the completion's."""
    return USAGE.labels(key_name, "prompt"), USAGE.labels(key_name, "completion")


def render_metrics(ready: bool, sequences: int, preparing: int, asleep: bool, extra: list[Metric]) -> bytes:
    """`preparing` sequences have not reached the engine yet, and routers must count them as waiting.

    `extra` families take the place of any of the same name.
    """
    HTTP_METRICS.flush()
    values = _PAGE.read(left_out=[family.name for family in extra])
    # The call to sleep or wake may have reached another front-end.
    state = "weights_offloaded" if asleep else "awake"
    for index, labels in _PAGE.samples_of("vllm:engine_sleep_state"):
        values[index] = labels["sleep_state"] == state
    for index, _ in _PAGE.samples_of("vllm:num_requests_waiting")[:1]:
        values[index] += preparing
    for name, value in (("prefrontal_ready", ready), ("prefrontal_open_sequences", sequences)):
        ((index, _),) = _PAGE.samples_of(name)
        values[index] = value
    return _PAGE.text(values, extra)
