from xml.etree import ElementTree

import pytest

from benchmarks.load import Trace, Window, frames_per_token, percentile, times_of
from benchmarks.report import draw, report
from benchmarks.results import Results, describe_setting
from benchmarks.runner import plan
from benchmarks.timings import MAX_STREAMS, find_limit, next_streams, summarize


def test_a_token_arrives_with_the_read_that_completes_it():
    assert times_of(b"tide", [b"a tide", b" ti", b"de tide"], [1, 2, 3]) == [1, 3, 3]


def test_percentiles_are_by_nearest_rank():
    values = list(range(200, 0, -1))
    assert (percentile(values, 50), percentile(values, 99), percentile([7], 99)) == (100, 198, 7)


def test_added_latency_leaves_out_the_engine():
    # The engine is slow to start and to write the third token, which the front-end merges with the fourth.
    trace = Trace(
        sent=0, arrived=2, left=[50, 70, 170, 190], received=[53, 73, 193, 193], frames=[53, 73, 193]
    )
    window = Window(0, 200)
    assert trace.added_to_first_token() == 5
    assert trace.delays(window) == [3, 3, 23, 3]
    assert trace.delays(Window(60, 180)) == [3, 23]
    assert trace.added_between_tokens(window) == [0, 20, -20]
    assert frames_per_token([trace], window) == 0.75


def level(streams=200, **changes):
    rates = {"engine_tokens_per_s": streams * 50, "tokens_per_s": streams * 50}
    cores = {"frontend_cores": 0.5, "engine_cores": 0.2, "generator_cores": 0.2}
    return {"streams": streams, "frames_per_token": 1, "late_delay_ms": 5} | rates | cores | changes


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({}, None),
        ({"engine_tokens_per_s": 8000, "tokens_per_s": 8000}, "engine"),
        ({"frames_per_token": 0.6, "frontend_cores": 1}, "front-end"),
        ({"late_delay_ms": 300, "frontend_cores": 1}, "front-end"),
        ({"tokens_per_s": 7000, "generator_cores": 0.95}, "load generator"),
        (
            {"late_delay_ms": 90, "frontend_cores": 0.7, "engine_cores": 0.6, "generator_cores": 0.6},
            "shared cores",
        ),
        ({"late_delay_ms": 90}, "unclear"),
    ],
)
def test_the_limit_is_put_on_whoever_gave_way(changes, limit):
    assert find_limit(level(**changes), cores=2) == limit


@pytest.mark.parametrize("capacity", [20, 90, 700, 5000])
def test_the_search_closes_in_on_the_capacity(capacity):
    levels = []
    while streams := next_streams(levels):
        behind = {"frames_per_token": 0.5, "limit": "front-end"}
        levels.append(level(streams, **(behind if streams > capacity else {"limit": None})))
    best = summarize(levels)
    assert 0.9 * min(capacity, MAX_STREAMS) <= best["streams"] <= capacity
    assert best["limit"] == ("front-end" if capacity < MAX_STREAMS else "none found")
    assert best["tokens_per_cpu_s"] == 2 * best["tokens_per_s"]


def test_servers_alternate_and_slow_cases_run_less():
    planned = plan(["cost"], ["chat", "long-tool"], ["prefrontal", "vllm-rs"], rounds=2, slow_rounds=1)
    assert [(each.case, each.server) for each in planned] == [
        ("chat", "prefrontal"),
        ("chat", "vllm-rs"),
        ("long-tool", "prefrontal"),
        ("long-tool", "vllm-rs"),
        ("chat", "vllm-rs"),
        ("chat", "prefrontal"),
    ]


def test_saved_figures_give_medians_ratios_and_failures(tmp_path):
    def run(server, cost):
        figures = {"cpu_us_per_token": cost, "frames_per_token": 1.0, "wall_s": 1}
        return {"section": "cost", "case": "chat", "server": server, "figures": figures}

    failed = {"section": "cost", "case": "chat", "server": "vllm", "error": "it refused"}
    runs = [run("prefrontal", 90), run("prefrontal", 40), run("prefrontal", 30), run("vllm-rs", 50), failed]
    Results(describe_setting(quick=False), runs).save(tmp_path / "figures.json")
    results = Results.load(tmp_path / "figures.json")
    text = report(results)
    assert "| 40.0 (1.00) | 50.0 (1.00) | failed | 3, 1, 0 | 0.80 |" in text
    assert "- vllm serve, cost, chat: it refused" in text
    assert "0.80×" in ElementTree.fromstring(draw(results)).itertext()
