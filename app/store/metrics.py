"""The store's metrics. A server without a store has none of them."""

from prometheus_client import Counter, Gauge

STORE_BYTES = Gauge("prefrontal_store_bytes", "The store's size.", multiprocess_mode="mostrecent")
STORE_USAGE = Gauge(
    "prefrontal_store_usage_ratio", "The store's size, over its limit.", multiprocess_mode="mostrecent"
)
STORE_KEY_USAGE = Gauge(
    "prefrontal_store_key_usage_ratio",
    "What the fullest key holds, over its share of the store.",
    multiprocess_mode="mostrecent",
)
STORE_FAILURES = Counter("prefrontal_store_failures", "Transactions of the store that failed.", ["reason"])
STORE_EVICTIONS = Counter("prefrontal_store_evictions", "Entries removed early, to keep the size limit.")

# Prometheus sees no increase in a series that begins at its first failure.
for _reason in ("store_full", "store_unavailable"):
    STORE_FAILURES.labels(_reason)
