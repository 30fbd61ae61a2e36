"""Takes a run's measurements within its time. Whatever fails is recorded, and stops nothing else."""

import asyncio
import gc
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import uvloop

from benchmarks.client import NotServed
from benchmarks.launch import Launch, attach
from benchmarks.results import OURS
from benchmarks.schedule import phases, plan

_LAUNCH_SECONDS = 300
_MEASUREMENT_SECONDS = 150
_ANSWER_SECONDS = 20
# For stopping the last servers.
_ENDING_SECONDS = 20


class Runner:
    def __init__(self, options, results):
        self._options = options
        self._results = results
        self._deadline = time.monotonic() + options.minutes * 60 - _ENDING_SECONDS

    def run(self):
        options = self._options
        names = ["attached"] if options.attach else list(dict.fromkeys(options.servers))
        for setup, together, sections in phases(options.sections, options.workloads, names):
            with ExitStack() as stack:
                servers = self._start(setup, together, stack) if self._seconds_left() else {}
                self._measure(sections, together, servers)

    def _seconds_left(self):
        return max(0, self._deadline - time.monotonic())

    def _start(self, setup, names, stack):
        """Those that have started."""
        if self._options.attach:
            return {"attached": attach(*self._options.attach)}
        print(f"Starting {', '.join(names)}, {setup.name}", file=sys.stderr)
        folder, began = Path(stack.enter_context(tempfile.TemporaryDirectory())), time.monotonic()
        launches, servers = {}, {}

        def record(name, **outcome):
            self._record({"section": "start", "case": setup.name, "server": name, **outcome}, began)

        for name in names:
            try:
                launches[name] = stack.enter_context(Launch(name, folder, setup=setup))
            except Exception as error:
                record(name, error=_describe(error))
        for name, launch in launches.items():
            try:
                seconds = min(began + _LAUNCH_SECONDS - time.monotonic(), self._seconds_left())
                servers[name] = launch.wait_ready(seconds)
                record(name, figures={"cpu_s": sum(servers[name].cpu_with_ended_children())})
            except Exception as error:
                record(name, error=_describe(error))
        for launch in launches.values():
            stack.callback(launch.ask_to_stop)  # All at once, before any is waited for.
        return servers

    def _measure(self, sections, names, servers):
        options, lacking = self._options, set()
        for each in plan(sections, options.workloads, names, options.rounds, options.slow_rounds):
            place = {"section": each.section, "case": each.case, "server": each.server}
            if tuple(place.values()) in lacking:
                continue
            began = time.monotonic()
            if not self._seconds_left():
                outcome = {"skipped": "the time was up"}
            elif each.server not in servers:
                outcome = {"skipped": "the server was down"}
            else:
                outcome = self._take(each, servers[each.server])
                if "error" in outcome and not self._answers(servers[each.server]):
                    del servers[each.server]
            if "not_served" in outcome:
                lacking.add(tuple(place.values()))
            self._record(place | outcome, began)

    def _take(self, measurement, server):
        seconds = min(_MEASUREMENT_SECONDS, self._seconds_left())
        gc.collect()
        gc.disable()  # A pause of the load generator would look like one of the server.
        try:
            return {"figures": _within(seconds, measurement.take(server, quick=self._options.quick))}
        except NotServed as why:
            return {"error" if measurement.server == OURS else "not_served": str(why)}
        except Exception as error:
            return {"error": _describe(error)} if self._seconds_left() else {"skipped": "the time was up"}
        finally:
            gc.enable()
            with suppress(Exception):  # The next server must have the cores to itself.
                _within(self._seconds_left(), server.settle())

    def _answers(self, server):
        """One that hangs would otherwise use up the time of all the others."""
        try:
            _within(min(_ANSWER_SECONDS, self._seconds_left()), server.prepare(step_ms=0))
        except Exception:
            return False
        return True

    def _record(self, run, began):
        seconds = time.monotonic() - began
        outcome = run.get("error") or run.get("not_served") or run.get("skipped") or f"{seconds:.0f} s"
        print(f"{run['section']}, {run['case']}, {run['server']}: {outcome}", file=sys.stderr)
        self._results.runs.append(run | {"seconds": seconds})
        if self._options.json:
            self._results.save(self._options.json)


def _within(seconds, coroutine):
    return uvloop.run(asyncio.wait_for(coroutine, seconds))


def _describe(error):
    return f"{type(error).__name__}: {error}".removesuffix(": ")
