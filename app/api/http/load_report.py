"""The server's load in a header of the reply, for a load balancer that asks for it.

The format is ORCA's (Open Request Cost Aggregation), which Envoy reads, and the names are vLLM's. The values
are those that `/metrics` would show at that moment, so they cover all front-ends.
"""

import json

from starlette.types import Scope

from app.api.http.context import context_of
from app.generation.service import Service
from app.metrics_page import MetricsPage

_ASKING_HEADER = b"endpoint-load-metrics-format"
_HEADER = b"endpoint-load-metrics"
# Its lines are made at the first request that asks.
_PAGE = MetricsPage()


def load_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    """The header with the load, if the request asks for it as `TEXT` or `JSON`."""
    asked = context_of(scope).headers.get(_ASKING_HEADER)
    if asked is None or asked.upper() not in (b"TEXT", b"JSON"):
        return []
    load = _load(scope["app"].state.service)
    if asked.upper() == b"JSON":
        report = json.dumps({"named_metrics": load})
    else:
        report = ", ".join(f"named_metrics.{name}={value}" for name, value in load.items())
    return [(_HEADER, b"%b %b" % (asked.upper(), report.encode()))]


def _load(service: Service) -> dict[str, float]:
    """One value for each name, however many engines there are.

    vLLM repeats a name for each data-parallel engine, of which a reader keeps only one.
    """
    service.flush_metrics()
    values = _PAGE.read(left_out=[])

    def by_engine(family: str) -> list[float]:
        return [float(values[index]) for index, _ in _PAGE.samples_of(family)]

    usage, waiting = by_engine("vllm:kv_cache_usage_perc"), by_engine("vllm:num_requests_waiting")
    return {
        "kv_cache_usage_perc": sum(usage) / max(len(usage), 1),
        # As in `/metrics`, those that have not reached the engine yet are waiting too.
        "num_requests_waiting": float(sum(waiting) + service.admission.preparing),
    }
