"""What is measured, on which server, in which order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.cost import measure_cost, measure_turns
from benchmarks.latency import LATENCY_CASES, measure_latency
from benchmarks.memory import measure_idle_memory, measure_stream_memory
from benchmarks.polling import POLLED_STREAMS, measure_polling
from benchmarks.restart import measure_restart
from benchmarks.results import OURS
from benchmarks.setups import ALONE, DEFAULT, STORE, VISION
from benchmarks.strict import TOOL_COUNTS, measure_strict_tools
from benchmarks.throughput import measure_throughput
from benchmarks.workloads import HISTORIES, LENGTHS, SCREENSHOTS, STORED, WORKLOADS

# In the order in which they run, each with the servers that it needs. The defaults come last, so that their
# further rounds can use up the time. Memory is first of those: later, new streams would fit into what earlier
# ones had freed.
SECTIONS = {
    "idle": ALONE,
    "restart": ALONE,
    "screenshots": VISION,
    "store": STORE,
    "memory": DEFAULT,
    "cost": DEFAULT,
    "history": DEFAULT,
    "metrics": DEFAULT,
    "strict": DEFAULT,
    "length": DEFAULT,
    "latency": DEFAULT,
    "throughput": DEFAULT,
}
_ONCE = ("memory", "idle", "restart")


@dataclass(frozen=True)
class Measurement:
    section: str
    case: str
    server: str
    take: Callable


def _cases(section, workloads):
    return {
        "memory": {"open streams": measure_stream_memory},
        "cost": _each(measure_cost, WORKLOADS, workloads),
        "store": _each(measure_cost, STORED, workloads),
        "history": _each(measure_turns, HISTORIES, HISTORIES),
        "length": _each(measure_cost, LENGTHS, LENGTHS),
        "screenshots": _each(measure_turns, SCREENSHOTS, SCREENSHOTS),
        "strict": {name: partial(measure_strict_tools, tool_count=n) for name, n in TOOL_COUNTS.items()},
        "metrics": {f"{POLLED_STREAMS} streams": measure_polling},
        "idle": {"all processes": measure_idle_memory},
        "restart": {"engine killed": measure_restart},
        "latency": {
            name: partial(measure_latency, long_prompt_tokens=n) for name, n in LATENCY_CASES.items()
        },
        "throughput": {"one token a step": measure_throughput},
    }[section]


def _each(measure, workloads, chosen):
    return {name: partial(measure, workload=each) for name, each in workloads.items() if name in chosen}


def phases(sections, workloads, servers):
    """Each start of the servers: how, which ones, and for which sections."""
    wanted = [section for section in SECTIONS if section in sections and _cases(section, workloads)]
    for setup in dict.fromkeys(SECTIONS[section] for section in wanted):
        able = [name for name in servers if name not in setup.refused_by]
        groups = [[name] for name in able] if setup.is_alone else [able]
        for group in filter(None, groups):
            yield setup, group, [section for section in wanted if SECTIONS[section] is setup]


def plan(sections, workloads, servers, rounds, slow_rounds):
    """Round by round, so that a run which is cut short has a figure for as much as possible.

    Servers take turns at each case, and the order turns round, so that drift favours none.
    """

    def rounds_of(section, case, server):
        if section == "store" and case in WORKLOADS and server != OURS:
            return 0  # Only Prefrontal's cost is compared with its Chat.
        if section in _ONCE:
            return 1
        return rounds if _is_repeated(section, case) and server != "vllm" else slow_rounds

    measurements = [
        Measurement(section, case, server, take)
        for number in range(max(rounds, slow_rounds))
        for section in SECTIONS
        if section in sections
        for case, take in _cases(section, workloads).items()
        for server in (servers[::-1] if number % 2 else servers)
        if number < rounds_of(section, case, server)
    ]
    return sorted(measurements, key=_can_wait)


def _is_repeated(section, case):
    """Workloads of requests take a few seconds. One of tokens takes twelve, so only `chat` is repeated."""
    if section in ("cost", "store"):
        return (WORKLOADS | STORED)[case].unit == "request" or (section, case) == ("cost", "chat")
    return section in ("history", "screenshots")


def _can_wait(measurement):
    """Whether it goes last, as one that takes a peer long and matters least."""
    if measurement.section == "length":
        return measurement.server in ("vllm", "vllm-rs")
    return measurement.server == "vllm" and (
        measurement.section == "latency" or measurement.case == "long-tool"
    )
