"""The store's metrics. A server without a store has none of them."""

from prometheus_client import Counter, Gauge

STORE_BYTES = Gauge("prefrontal_store_bytes", "The store's size.", multiprocess_mode="mostrecent")
STORE_FAILURES = Counter("prefrontal_store_failures", "Transactions of the store that failed.", ["reason"])
STORE_EVICTIONS = Counter("prefrontal_store_evictions", "Entries removed early, to keep the size limit.")
