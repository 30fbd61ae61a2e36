"""Counts, durations and sizes of HTTP requests: our series, and those of vLLM's FastAPI instrumentator."""

from collections import defaultdict

from prometheus_client import Counter, Histogram, Summary

from app.prometheus.observing import observe_all

_BY_ROUTE = Counter("prefrontal_http_requests", "Requests answered.", ["route", "status"])

_FINE_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 7.5, 10)

# These have the names, labels and buckets that they have in vLLM.
_REQUESTS = Counter("http_requests", "Requests, by class of status.", ["method", "status", "handler"])
_REQUEST_SIZE = Summary("http_request_size_bytes", "The Content-Length of requests.", ["handler"])
_RESPONSE_SIZE = Summary("http_response_size_bytes", "The Content-Length of responses.", ["handler"])
_DURATION = Histogram(
    "http_request_duration_seconds",
    "Time to the end of the response, by route.",
    ["method", "handler"],
    buckets=(0.1, 0.5, 1),
)
_FINE_DURATION = Histogram(
    "http_request_duration_highr_seconds",
    "Time to the end of the response, in finer buckets.",
    buckets=(*_FINE_BUCKETS, 30, 60),
)
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
# For a server that doesn't call `flush`.
_MAX_NOTES = 1024


class HttpMetrics:
    """`note` only writes a request down. `flush` records those with the same labels together."""

    def __init__(self) -> None:
        self._notes: defaultdict[tuple[str, str | None, int], list[tuple[float, int, int]]] = defaultdict(
            list
        )

    def note(
        self, method: str, route: str | None, status: int, seconds: float, bytes_in: int, bytes_out: int
    ) -> None:
        """`route` is a pattern of ours, or None if no route has the path."""
        notes = self._notes[method, route, status]
        notes.append((seconds, bytes_in, bytes_out))
        if len(notes) >= _MAX_NOTES:
            self.flush()

    def flush(self) -> None:
        while self._notes:
            (method, route, status), notes = self._notes.popitem()
            _BY_ROUTE.labels(route or "other", status).inc(len(notes))
            _record(method if method in _METHODS else "other", route or "none", status, notes)


def _record(method: str, handler: str, status: int, notes: list[tuple[float, int, int]]) -> None:
    seconds, bytes_in, bytes_out = zip(*notes, strict=True)
    _REQUESTS.labels(method, f"{status // 100}xx", handler).inc(len(notes))
    observe_all(_DURATION.labels(method, handler), seconds)
    observe_all(_FINE_DURATION, seconds)
    observe_all(_REQUEST_SIZE.labels(handler), bytes_in)
    observe_all(_RESPONSE_SIZE.labels(handler), bytes_out)


HTTP_METRICS = HttpMetrics()
