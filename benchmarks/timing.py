"""The arithmetic on timestamps. All are seconds on the monotonic clock, which processes share."""

import math
import re
from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Window:
    start: float
    end: float
    frontend_cores: float = 0
    engine_cores: float = 0
    generator_cores: float = 0

    def select(self, times):
        """The slice of the sorted `times` that falls inside."""
        return slice(bisect_left(times, self.start), bisect_left(times, self.end))

    def count(self, series):
        return sum(len(times[self.select(times)]) for times in series)

    def rate(self, series):
        return self.count(series) / (self.end - self.start)

    def while_open(self, traces):
        """Cut short where the first of these streams ended."""
        return replace(self, end=min(self.end, *(trace.left[-1] for trace in traces)))

    def cores(self):
        return {name: value for name, value in vars(self).items() if name.endswith("_cores")}


@dataclass(frozen=True)
class Trace:
    sent: float  # by the client
    arrived: float  # at the engine
    left: list[float]  # the engine, for each token
    received: list[float]  # by the client, for each token
    frames: list[float]  # received by the client

    def added_to_first_token(self):
        """The way in plus the way out."""
        return (self.arrived - self.sent) + (self.received[0] - self.left[0])

    def delays(self, window):
        """From engine to client, for the tokens that left in the window."""
        chosen = window.select(self.left)
        return [got - left for left, got in zip(self.left[chosen], self.received[chosen], strict=True)]

    def added_between_tokens(self, window):
        """How much longer each gap was at the client than at the engine."""
        return [later - earlier for earlier, later in pairwise(self.delays(window))]


def times_of(text, reads, read_times):
    """For each occurrence of `text` in a stream, the time of the read that completed it."""
    ends = list(accumulate(map(len, reads)))
    matches = re.finditer(re.escape(text), b"".join(reads))
    return [read_times[bisect_left(ends, match.end())] for match in matches]


def percentile(values, percent):
    """By nearest rank, so that the result is a value that was measured."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def frames_per_token(traces, window):
    tokens = window.count(trace.received for trace in traces)
    return window.count(trace.frames for trace in traces) / tokens if tokens else 0
