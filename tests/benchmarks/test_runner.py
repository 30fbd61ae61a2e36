"""A run keeps what it can, whatever its servers do. Here they are stand-ins."""

from types import SimpleNamespace

import pytest

from benchmarks import runner
from benchmarks.client import BenchError, NotServed
from benchmarks.report import report
from benchmarks.results import SERVERS, Results, describe_setting
from benchmarks.timings import stages
from benchmarks.workloads import STORED, WORKLOADS


class StandIn:
    """Both a launch and its server. `fault` is what goes wrong with it."""

    def __init__(self, fault):
        self.fault = fault

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def ask_to_stop(self):
        pass

    def wait_ready(self, seconds):
        if self.fault == "start":
            raise BenchError("it did not start")
        return self

    def cpu_with_ended_children(self):
        return 1, 1

    async def settle(self):
        if self.fault:
            raise BenchError("it has no engine")

    async def prepare(self, step_ms):
        if self.fault == "hang":
            raise TimeoutError

    async def measure(self, quick):
        await self.prepare(0)
        if self.fault == "refuse":
            raise BenchError("it refused")
        if self.fault == "lack":
            raise NotServed("it has no such route")
        return {"wall_s": 1}


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(fault, sections=("store", "cost"), minutes=20):
        monkeypatch.setattr(runner, "Launch", lambda name, *_, **__: StandIn(name == "vllm-rs" and fault))
        options = SimpleNamespace(
            sections=sections,
            servers=SERVERS,
            workloads=WORKLOADS | STORED,
            rounds=2,
            slow_rounds=1,
            minutes=minutes,
            quick=False,
            attach=None,
            json=tmp_path / "figures.json",
        )
        runner.Runner(options, Results(describe_setting(quick=False))).run()
        return Results.load(options.json)

    cases = runner._cases
    monkeypatch.setattr(runner, "_cases", lambda *given: dict.fromkeys(cases(*given), StandIn.measure))
    monkeypatch.setattr(runner, "gc", SimpleNamespace(collect=int, disable=int, enable=int))
    return run


@pytest.mark.parametrize(
    ("fault", "outcomes"),
    [
        ("start", ["skipped", "skipped"]),
        ("hang", ["error", "skipped"]),
        ("refuse", ["error", "error"]),
        ("lack", ["not_served"]),
        ("settle", ["figures", "figures"]),
    ],
)
def test_a_failing_peer_costs_only_its_own_figures(run, fault, outcomes):
    results = run(fault)
    runs = results.select(section="cost", case="chat", server="vllm-rs")
    assert all(outcome in each for outcome, each in zip(outcomes, runs, strict=True))
    assert all("figures" in each for each in results.runs if each["server"] != "vllm-rs")


def test_what_there_is_no_time_for_is_reported_as_skipped(run):
    results = run(None, sections=runner.SECTIONS, minutes=0)
    assert {each["section"] for each in results.runs} == set(runner.SECTIONS)
    assert "- Prefrontal, cost, chat: the time was up" in report(results)


def test_a_stage_of_a_restart_needs_both_of_its_ends():
    assert stages([0, 1, None, 12, 11.9]) == {"noticing_s": 1, "resuming_s": 0}
