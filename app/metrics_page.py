"""Writes the text of `/metrics`, changing only the lines whose values differ from the last scrape.

prometheus_client builds and formats every sample for each scrape, and routers scrape every 50 ms. Here it
does so only when a series has come or gone. From that page we keep each line, and which raw values add up to
its number. A raw value is one that the library stores: a counter, a gauge, a histogram's sum, or one bucket
without those below it. Each scrape reads all of them anew, from the library's private fields and files.

Fast path: for 550 lines, a scrape takes 0.7 ms of CPU time. The library's own page takes 6 ms, or 11 ms with
four front-ends. Its public `collect` alone, before any text is written, takes 2.5 and 8 ms.
"""

import io
import json
import mmap
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    Summary,
    generate_latest,
)
from prometheus_client.mmap_dict import MmapedDict
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.utils import floatToGoString

_Numbers: TypeAlias = NDArray[np.float64]
# A sample's name and labels.
_Series: TypeAlias = tuple[str, frozenset[tuple[str, str]]]

_DOUBLE_BYTES = 8
# How long the text of the families without raw values is used again. They describe the process, and no router
# reads them. They come from /proc, and reading them anew would nearly double a scrape's CPU time.
_COMPUTED_SECONDS = 1.0


class MetricsPage:
    """The page of one front-end. A scrape calls `read`, may change the values, and gives them to `text`."""

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        self._registry = registry
        self._lines: _Lines | None = None

    def read(self, left_out: list[str]) -> _Numbers:
        """The present value of each sample, but for the families that are `left_out`."""
        lines = self._lines
        if lines is None or lines.left_out != left_out or not lines.source.is_current():
            folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
            source = _FileValues(folder) if folder else _MemoryValues(self._registry)
            lines = self._lines = _Lines(source, left_out)
        return lines.read()

    def samples_of(self, family: str) -> list[tuple[int, dict[str, str]]]:
        """A family's samples: the index of each among the values, and its labels."""
        assert self._lines
        return self._lines.samples.get(family, [])

    def text(self, values: _Numbers, extra: list[Metric]) -> bytes:
        """The page with these values, and with the `extra` families at its end."""
        assert self._lines
        return b"".join([self._lines.computed_text(), *self._lines.showing(values), _library_text(extra)])


class _Lines:
    """The page's lines for one set of series, and the raw values that each line sums."""

    def __init__(self, source: "_MemoryValues | _FileValues", left_out: list[str]) -> None:
        self.source = source
        self.left_out = left_out
        self.samples: dict[str, list[tuple[int, dict[str, str]]]] = {}
        families = [family for family in source.families() if family.name not in left_out]
        terms: list[list[int]] = []
        for family in families:
            labels = [sample.labels for sample in family.samples]
            self.samples[family.name] = list(enumerate(labels, len(terms)))
            terms += _terms(family, source.places)
        # For each term of each sum, the place of its raw value and the index of the sample that it adds to.
        self._places = np.array([place for places in terms for place in places], np.intp)
        self._indexes = np.array([index for index, places in enumerate(terms) for _ in places], np.intp)

        self._lines = io.BytesIO(_library_text(families)).readlines()
        # For each sample: the number of its line, that line without the value, and the value that it shows.
        self._rows = [row for row, line in enumerate(self._lines) if not line.startswith(b"#")]
        self._heads = [self._lines[row].rpartition(b" ")[0] for row in self._rows]
        self._shown = np.array([sample.value for family in families for sample in family.samples], float)

        self._computed = b""
        self._computed_expiry = 0.0

    def read(self) -> _Numbers:
        sums = np.bincount(self._indexes, self.source.read()[self._places], len(self._rows))
        return sums.astype(np.float64, copy=False)

    def showing(self, values: _Numbers) -> list[bytes]:
        (changed,) = (values != self._shown).nonzero()
        for index, value in zip(changed.tolist(), values[changed].tolist(), strict=True):
            self._lines[self._rows[index]] = self._heads[index] + _line_end(value)
        self._shown = values
        return self._lines

    def computed_text(self) -> bytes:
        """The text of the families that have no raw values, such as the process's CPU time."""
        now = time.monotonic()
        if now >= self._computed_expiry:
            self._computed = _library_text(_collect(self.source.computed))
            self._computed_expiry = now + _COMPUTED_SECONDS
        return self._computed


class _MemoryValues:
    """The raw values of a lone front-end, which are objects in its memory."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._collectors: list[Any] = list(registry._collector_to_names)
        self._metrics = [each for each in self._collectors if _has_raw_values(each)]
        self._labelled = [metric for metric in self._metrics if metric._labelnames]
        self._children = [metric._metrics.copy() for metric in self._labelled]
        holders = dict(pair for metric in self._metrics for pair in _raw_values_of(metric))
        self._holders = list(holders.values())
        # Where each series has its raw values in what `read` returns.
        self.places = {series: [place] for place, series in enumerate(holders)}
        # The collectors that have none.
        self.computed = [each for each in self._collectors if each not in self._metrics]

    def is_current(self) -> bool:
        """Whether no series has come or gone since this was made."""
        children = [metric._metrics for metric in self._labelled]
        return children == self._children and list(self._registry._collector_to_names) == self._collectors

    def read(self) -> _Numbers:
        return np.fromiter(map(attrgetter("_value"), self._holders), np.float64, len(self._holders))

    def families(self) -> Iterable[Metric]:
        """What the library makes of these values."""
        return _collect(self._metrics)


class _FileValues:
    """The raw values of several front-ends, which each keep theirs in files of one folder.

    A file is named `TYPE_PID.db`, or `gauge_MODE_PID.db`. It begins with the length of the part in use.
    Entries are only ever appended: a key, and then two doubles for the value and the time it was set.
    So the files, joined and taken as an array of doubles, have each value in a place that doesn't change.
    """

    computed = ()

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._names = os.listdir(folder)
        self._maps: list[mmap.mmap] = []
        self._has_all_files = True
        self.places: dict[_Series, list[int]] = defaultdict(list)
        # For the gauges that show one process's value: the mode that says whose, and the places of all.
        self._candidates: dict[_Series, tuple[str, list[int]]] = {}
        for name in self._names:
            if name.endswith(".db"):
                self._add_file(name)
        for gauge, (_, places) in self._candidates.items():
            self.places[gauge] = places[:1]

    def is_current(self) -> bool:
        if not self._has_all_files or os.listdir(self._folder) != self._names:
            return False
        return all(int.from_bytes(each[:4], sys.byteorder) == len(each) for each in self._maps)

    def read(self) -> _Numbers:
        doubles = memoryview(bytearray().join(self._maps)).cast("d")
        for mode, places in self._candidates.values():
            if mode == "mostrecent":
                chosen = max(places, key=lambda place: doubles[place + 1])
            elif mode == "max":
                chosen = max(places, key=doubles.__getitem__)
            else:
                chosen = min(places, key=doubles.__getitem__)
            doubles[places[0]] = doubles[chosen]
        return np.asarray(doubles)

    def families(self) -> Iterable[Metric]:
        return MultiProcessCollector(None, self._folder).collect()

    def _add_file(self, file_name: str) -> None:
        path = os.path.join(self._folder, file_name)
        entries = list(MmapedDict.read_all_values_from_file(path))
        if not entries:  # Its process is just making it.
            self._has_all_files = False
            return
        kind, *words = file_name.removesuffix(".db").split("_")
        mode = words[0].removeprefix("live") if kind == "gauge" else "sum"
        start = sum(map(len, self._maps))
        for key, _, _, position in entries:
            _, name, labels, _ = json.loads(key)
            if mode == "all":
                labels["pid"] = words[1]
            place = (start + position) // _DOUBLE_BYTES
            if mode in ("sum", "all"):
                self.places[_series(name, labels)].append(place)
            else:
                self._candidates.setdefault(_series(name, labels), (mode, []))[1].append(place)
        with open(path, "rb") as file:
            self._maps.append(mmap.mmap(file.fileno(), position + 2 * _DOUBLE_BYTES, access=mmap.ACCESS_READ))


def _has_raw_values(collector: Any) -> bool:
    if not isinstance(collector, Counter | Gauge | Summary | Histogram):
        return False
    # `Gauge.set_function` puts this on a gauge, whose value then comes from a call.
    return not any("_child_samples" in vars(child) for child in _children_of(collector))


def _children_of(metric: Any) -> list[Any]:
    return list(metric._metrics.values()) if metric._labelnames else [metric]


def _raw_values_of(metric: Any) -> Iterator[tuple[_Series, Any]]:
    """Each of a metric's series, with the object that holds its raw value."""
    name = metric._name
    for child in _children_of(metric):
        labels = dict(zip(child._labelnames, child._labelvalues, strict=True))
        match child:
            case Counter():
                yield _series(f"{name}_total", labels), child._value
            case Gauge():
                yield _series(name, labels), child._value
            case Summary():
                yield _series(f"{name}_count", labels), child._count
                yield _series(f"{name}_sum", labels), child._sum
            case Histogram():
                for bound, bucket in zip(child._upper_bounds, child._buckets, strict=True):
                    yield _series(f"{name}_bucket", labels | {"le": floatToGoString(bound)}), bucket
                yield _series(f"{name}_sum", labels), child._sum


def _series(name: str, labels: dict[str, str]) -> _Series:
    return name, frozenset(labels.items())


def _terms(family: Metric, places: dict[_Series, list[int]]) -> list[list[int]]:
    """For each sample, the places of the raw values whose sum it is."""
    terms: list[list[int]] = []
    buckets: list[int] = []
    for sample in family.samples:
        # A series that is newer than `places` has none, and shows 0 until the next scrape.
        own = places.get(_series(sample.name, sample.labels), [])
        if family.type != "histogram" or sample.name.endswith("_sum"):
            terms.append(own)
        elif sample.name.endswith("_bucket"):  # It counts those below it too.
            buckets = buckets + own
            terms.append(buckets)
        else:  # The count follows the last bucket, and equals it.
            terms.append(buckets)
            buckets = []
    return terms


def _collect(collectors: Iterable[Any]) -> list[Metric]:
    return [family for collector in collectors for family in collector.collect()]


def _library_text(families: list[Metric]) -> bytes:
    return generate_latest(SimpleNamespace(collect=lambda: families))


@lru_cache(maxsize=1024)
def _line_end(value: float) -> bytes:
    """The text after a line's labels.

    Neighbouring buckets mostly have the same count, so the cache saves a fifth of a scrape's CPU time.
    """
    return f" {floatToGoString(value)}\n".encode()
