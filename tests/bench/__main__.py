"""Measures Prefrontal beside `vllm serve` and `vllm-rs`, all on the replay engine. Keep the machine quiet."""

import argparse
import resource
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.bench import schedule
from tests.bench.client import BenchError
from tests.bench.plot import draw
from tests.bench.report import report
from tests.bench.results import SERVERS, Results, describe_setting
from tests.bench.workloads import WORKLOADS


def main():
    options = _parse_flags()
    for path in filter(None, (options.json, options.svg)):
        path.parent.mkdir(parents=True, exist_ok=True)
    results = Results.load(options.redraw) if options.redraw else _measure(options)
    print(report(results))
    if options.svg:
        if plot := draw(results):
            options.svg.write_text(plot)
        else:
            print("No plot: it needs the cost section, with vllm-rs.", file=sys.stderr)
    return int(any("error" in run for run in results.runs))


def _parse_flags():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    flag = parser.add_argument
    for name, choices in (("sections", schedule.SECTIONS), ("servers", SERVERS), ("workloads", WORKLOADS)):
        words = list(choices)
        flag(f"--{name}", nargs="+", choices=words, default=words, metavar="NAME", help=", ".join(words))
    flag("--rounds", type=int, help="rounds of the cost section (default 3)")
    flag(
        "--slow-rounds",
        type=int,
        default=1,
        help="rounds of what is slow: long-tool, vllm serve, length, latency and throughput (default 1)",
    )
    flag("--quick", action="store_true", help="only check that it works; the figures mean nothing")
    flag("--attach", type=_address, metavar="PORT:PID", help="measure this replay server, and start none")
    flag("--json", type=Path, metavar="FILE", help="write the raw figures here, after each measurement")
    flag("--svg", type=Path, metavar="FILE", help="write the plot here")
    flag("--redraw", type=Path, metavar="FILE", help="measure nothing; read the figures from this JSON")
    options = parser.parse_args()
    options.rounds = options.rounds or (1 if options.quick else 3)
    return options


def _address(text):
    port, pid = text.split(":")
    return int(port), int(pid)


def _measure(options):
    results = Results(describe_setting(options.quick))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # asyncio turns SIGINT into a clean cancellation. uvloop may swallow what another handler raises.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for each in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        with ExitStack() as stack:
            servers = _start(options, stack, results)
            rounds = options.rounds, options.slow_rounds
            for measurement in schedule.plan(options.sections, options.workloads, list(servers), *rounds):
                results.runs.append(schedule.run(measurement, servers[measurement.server], options.quick))
                if options.json:
                    results.save(options.json)
    except KeyboardInterrupt:
        results.runs.append({"section": "run", "case": "", "server": "", "error": "interrupted"})
    return results


def _start(options, stack, results):
    from tests.bench.launch import Launch, attach  # Slow to import, and --redraw needs none of it.

    if options.attach:
        return {"attached": attach(*options.attach)}
    print(f"Starting {', '.join(options.servers)}", file=sys.stderr)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    launches = {name: stack.enter_context(Launch(name, folder)) for name in dict.fromkeys(options.servers)}
    servers = {}
    for name, launch in launches.items():
        try:
            servers[name] = launch.wait_ready()
        except BenchError as error:
            results.runs.append({"section": "start", "case": "", "server": name, "error": str(error)})
    return servers


if __name__ == "__main__":
    sys.exit(main())
