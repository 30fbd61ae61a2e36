"""The raw figures of a run, as they are saved, and the medians and ratios drawn from them."""

import json
import os
import platform
import re
import statistics
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.workloads import STORED, WORKLOADS

SERVERS = {"prefrontal": "Prefrontal", "vllm-rs": "vllm-rs", "vllm": "vllm serve"}
OURS, REFERENCE = "prefrontal", "vllm-rs"


def cost_figure(workload):
    return "cpu_ms_per_request" if (WORKLOADS | STORED)[workload].unit == "request" else "cpu_us_per_token"


@dataclass
class Results:
    """A run has a `section`, a `case`, a `server`, and `figures`, `error`, `not_served` or `skipped`."""

    setting: dict
    runs: list[dict] = field(default_factory=list)

    @classmethod
    def load(cls, *paths):
        """Several files count as further rounds of one run, in the setting of the last."""
        parts = [cls(**json.loads(path.read_text())) for path in paths]
        setting = parts[-1].setting | {"quick": any(part.setting["quick"] for part in parts)}
        return cls(setting, [run for part in parts for run in part.runs])

    def save(self, path):
        """An interrupted write leaves the earlier figures."""
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(json.dumps(_rounded(asdict(self)), indent=1) + "\n")
        partial.replace(path)

    def select(self, **wanted):
        return [run for run in self.runs if wanted.items() <= run.items()]

    def cases(self, section):
        return list(dict.fromkeys(run["case"] for run in self.select(section=section)))

    def servers(self, section):
        present = dict.fromkeys(run["server"] for run in self.select(section=section))
        return [name for name in SERVERS | present if name in present]

    def values(self, section, case, server, figure):
        runs = self.select(section=section, case=case, server=server)
        return [value for run in runs if (value := run.get("figures", {}).get(figure)) is not None]

    def median(self, section, case, server, figure):
        values = self.values(section, case, server, figure)
        return statistics.median(values) if values else None

    def relative_cost(self, workload, server):
        medians = (self.median("cost", workload, name, cost_figure(workload)) for name in (server, REFERENCE))
        return ratio(*medians)


def ratio(value, base):
    return value / base if value is not None and base else None


def describe_setting(quick):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "processor": processor[1] if processor else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "python": platform.python_version(),
        "vllm": version("vllm"),
        "prefrontal": version("prefrontal"),
        "quick": quick,
    }


def _rounded(value):
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_rounded(each) for each in value]
    return round(value, 4) if isinstance(value, float) else value
