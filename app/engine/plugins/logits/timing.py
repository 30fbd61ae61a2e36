"""The time that a worker process has spent in each processor, kept until the front-end takes it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import record_function

_seconds: defaultdict[str, float] = defaultdict(float)


@contextmanager
def timed(name: str) -> Iterator[None]:
    """Counts host time. Time on the device shows in vLLM's profiler, under the label."""
    start = time.perf_counter()
    try:
        with record_function(f"logits_processor:{name}"):
            yield
    finally:
        _seconds[name] += time.perf_counter() - start


class WorkerExtension:
    """vLLM mixes this into its worker class, which makes the method callable from the front-end."""

    def take_processor_seconds(self) -> dict[str, float]:
        taken = dict(_seconds)
        _seconds.clear()
        return taken
