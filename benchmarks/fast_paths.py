"""What each fast path saves of the front-end's CPU time: `python -m benchmarks.fast_paths [NAME ...]`.

A gain of a few percent is smaller than the difference between two runs. So two servers take the same
workload at the same time, one of them with the fast path turned off, and then they change places.
"""

import asyncio
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

import uvloop

from benchmarks.cpu_and_memory import measure_cost, measure_turns
from benchmarks.servers import DEFAULT, STORE, Launch
from benchmarks.workloads import SCREENSHOTS, STORED, WORKLOADS

# The workloads on which each one should show.
CASES = {
    "socket writer": ["chat"],
    "batched writes": ["chat"],
    "prebuilt events": ["chat"],
    "shared gaps": ["chat"],
    "batched metrics": ["chat"],
    "pass-through": ["chat", "logprobs"],
    "splits": ["tools"],
    "direct routing": ["short"],
    "resent bodies": ["agent"],
    "inline planning": ["short"],
    "prototypes": ["short", "agent"],
    "zmq": ["chat", "short"],
    "prepared statements": ["agent-stored"],
    "recent histories": ["agent-chained"],
}
_WORKLOADS = {DEFAULT: WORKLOADS, STORE: STORED}


class Switchable:
    def __init__(self, folder, setup, stack):
        folder.mkdir()
        self._file = folder / "switch"
        program = [sys.executable, "-m", "benchmarks.switchable"]
        launch = Launch("prefrontal", folder, program, setup, SWITCH_FILE=str(self._file))
        self.launch = stack.enter_context(launch)
        self._off = ""

    def turn_off(self, fast_path):
        needs_new_engine = (fast_path == "zmq") != (self._off == "zmq")
        self._off = fast_path
        self._file.write_text(fast_path)
        self.launch.process.send_signal(signal.SIGUSR1)
        time.sleep(0.5)
        if needs_new_engine:
            self.launch.wait_ready().processes()[1][0].kill()
            time.sleep(2)


async def _ratio(fast, plain, workload):
    measure = measure_turns if workload in SCREENSHOTS.values() else measure_cost
    both = await asyncio.gather(*(measure(each, workload, quick=False) for each in (fast, plain)))
    return both[0]["cpu_us_per_token"] / both[1]["cpu_us_per_token"]


def _measure(pair, setup, fast_path):
    ratios = {workload: [] for workload in CASES[fast_path]}
    for fast, plain in (pair, pair[::-1]):
        fast.turn_off("")
        plain.turn_off(fast_path)
        servers = [each.launch.wait_ready() for each in (fast, plain)]
        for workload, found in ratios.items():
            found.append(uvloop.run(_ratio(*servers, _WORKLOADS[setup][workload])))
    for workload, found in ratios.items():
        each = ", ".join(f"{1 - ratio:.1%}" for ratio in found)
        print(f"{fast_path:<21}{workload:<17}saves {1 - geometric_mean(found):6.1%}  ({each})", flush=True)


def _setup_for(fast_path):
    return next(setup for setup, workloads in _WORKLOADS.items() if CASES[fast_path][0] in workloads)


def main():
    for setup, fast_paths in groupby(sys.argv[1:] or CASES, _setup_for):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            pair = [Switchable(folder / name, setup, stack) for name in "ab"]
            servers = [each.launch.wait_ready() for each in pair]
            uvloop.run(_ratio(*servers, WORKLOADS["short"]))  # To warm up.
            for fast_path in fast_paths:
                _measure(pair, setup, fast_path)


if __name__ == "__main__":
    main()
