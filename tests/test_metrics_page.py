"""After any change to any metric, the page is prometheus_client's own, byte for byte."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, Summary, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.values import MultiProcessValue

import app.metrics  # noqa: F401  It turns the `_created` series off.
from app.metrics_page import MetricsPage

LABELS = ["a", "b c", 'quo"te\\', "line\nbreak\r", "é 1.0", "# ", *map(str, range(8))]
AMOUNTS = [0, 1, 0.1, 2.5, 1e-7, 999_999, 1e6, 123_456_789.5, 1e22]
MODES = ["all", "liveall", "min", "max", "livemax", "sum", "mostrecent", "livemostrecent"]


def changes(registry, rng):
    """Each function that it returns changes one metric, and may give it a new series."""
    options = {
        "documentation": "Two\nlines. " + "Long enough for a file to grow. " * 40,
        "registry": registry,
    }
    counter = Counter("c:plain", **options)
    by_label = Counter("c_labelled", labelnames=["z", "a"], **options)
    summary = Summary("s", labelnames=["x"], **options)
    histogram = Histogram("h", labelnames=["x"], buckets=(0.1, 1, 1e6), **options)
    gauges = [Gauge(f"g_{mode}", labelnames=["x"], multiprocess_mode=mode, **options) for mode in MODES]
    odd = [-3, float("inf"), float("nan")]
    return [
        lambda: counter.inc(rng.choice(AMOUNTS)),
        lambda: by_label.labels(rng.choice(LABELS), "k").inc(rng.choice(AMOUNTS)),
        lambda: summary.labels(rng.choice(LABELS)).observe(rng.choice(AMOUNTS)),
        lambda: histogram.labels(rng.choice(LABELS)).observe(rng.choice(AMOUNTS)),
        lambda: rng.choice(gauges).labels(rng.choice(LABELS[:2])).set(rng.choice(AMOUNTS + odd)),
        lambda: rng.choice(gauges).labels("a").set(rng.choice(AMOUNTS)),
    ]


def scrape(page, left_out=(), extra=()):
    return page.text(page.read(list(left_out)), list(extra))


def test_with_one_process(monkeypatch):
    monkeypatch.setattr("app.metrics_page._COMPUTED_SECONDS", 0)
    rng, registry = random.Random(0), CollectorRegistry()
    page = MetricsPage(registry)
    assert scrape(page) == b""
    Info("build", "", registry=registry).info({"version": "1"})
    Gauge("called", "", registry=registry).set_function(lambda: step)
    choices = changes(registry, rng)
    for step in range(200):
        for change in rng.choices(choices, k=step % 3):
            change()
        assert scrape(page) == generate_latest(registry)


def test_a_computed_family_is_up_to_a_second_old(monkeypatch):
    monkeypatch.setattr("app.metrics_page.time", SimpleNamespace(monotonic=lambda: now))
    registry = CollectorRegistry()
    page, shown = MetricsPage(registry), []
    Gauge("called", "", registry=registry).set_function(lambda: now)
    for now in (5, 5.5, 6, 6.5, 9):  # noqa: B007
        shown.append(float(scrape(page).split()[-1]))
    assert shown == [5, 5, 6, 6, 9]


def test_with_several_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    rng, page, processes = random.Random(0), MetricsPage(), []
    assert scrape(page) == b""
    for step in range(200):
        if step % 50 == 0:
            value_class = MultiProcessValue(lambda pid=step: pid)
            monkeypatch.setattr("prometheus_client.values.ValueClass", value_class)
            processes.append((value_class, changes(None, rng)))
        value_class, choices = rng.choice(processes)
        monkeypatch.setattr("prometheus_client.values.ValueClass", value_class)
        for change in rng.choices(choices, k=step % 3):
            change()
        assert scrape(page) == generate_latest(MultiProcessCollector(None))
    for value_class, _ in processes:
        value_class.close_all_files()


def test_a_file_that_is_still_empty_is_read_later(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    Path(tmp_path, "counter_7.db").touch()
    page, value_class = MetricsPage(), MultiProcessValue(lambda: 7)
    assert scrape(page) == b""
    monkeypatch.setattr("prometheus_client.values.ValueClass", value_class)
    Counter("late", "", registry=None).inc()
    assert b"late_total 1.0\n" in scrape(page)
    value_class.close_all_files()


@pytest.mark.parametrize("remove", ["series", "metric"])
def test_what_is_replaced_by_its_like_is_read_anew(remove):
    registry = CollectorRegistry()
    page, gauge = MetricsPage(registry), Gauge("g", "", ["x"], registry=registry)
    gauge.labels("a").set(1)
    scrape(page)
    if remove == "series":
        gauge.remove("a")
    else:
        registry.unregister(gauge)
        gauge = Gauge("g", "", ["x"], registry=registry)
    gauge.labels("a").set(2)
    assert scrape(page) == generate_latest(registry)


def test_a_scrape_changes_values_and_replaces_families_only_for_itself():
    registry = CollectorRegistry()
    page = MetricsPage(registry)
    Gauge("replaced", "", registry=registry)
    Gauge("g", "", ["x"], registry=registry).labels("a").set(1)
    values = page.read([])
    ((index, labels),) = page.samples_of("g")
    values[index] += 2
    assert labels == {"x": "a"} and b'g{x="a"} 3.0\n' in page.text(values, [])
    for value in (5, 6):
        extra = [GaugeMetricFamily("replaced", "", value)]
        kept = generate_latest(registry.restricted_registry(["g"]))
        assert (
            scrape(page, ["replaced"], extra)
            == kept + b"# HELP replaced \n# TYPE replaced gauge\nreplaced %d.0\n" % value
        )
    assert scrape(page) == generate_latest(registry)
