"""The results as Markdown tables."""

from tests.bench.results import OURS, REFERENCE, SERVERS, TARGETS, cost_figure, ratio

_UNITS = {"cpu_us_per_token": "µs a token", "cpu_ms_per_request": "ms a request"}
_LENGTH_TOLERANCE = 0.2


def report(results):
    sections = {
        "cost": ("CPU", _cost),
        "throughput": ("Throughput", _throughput),
        "latency": ("Added latency", _latency),
        "memory": ("Memory", _memory),
        "length": ("Cost by length of reply", _length),
    }
    parts = [_setting(results.setting)]
    for section, (title, write) in sections.items():
        if results.select(section=section):
            parts += [f"### {title}", *write(results)]
    if failures := [_failure(run) for run in results.runs if "error" in run]:
        parts += ["### Failed", "\n".join(failures)]
    return "\n\n".join(parts)


def _setting(setting):
    text = (
        "{cores} cores of {processor}, {memory_gib} GiB. "
        "Prefrontal {prefrontal}, vLLM {vllm}, Python {python}. {date}."
    ).format(**setting)
    return text + (" **A quick run: the figures mean nothing.**" if setting["quick"] else "")


def _cost(results):
    servers = results.servers("cost")
    compared = OURS in servers and REFERENCE in servers
    rows = []
    for workload in results.cases("cost"):
        row = [workload, _UNITS[cost_figure(workload)]]
        row += [_with_frames(results, "cost", workload, name, cost_figure(workload)) for name in servers]
        row += [", ".join(str(len(results.values("cost", workload, name, "wall_s"))) for name in servers)]
        if compared:
            relative, target = results.relative_cost(workload, OURS), TARGETS[workload]
            row += [_number(relative, 2), f"{target}: {_verdict(relative, 0, target)}"]
        rows.append(row)
    head = ["Workload", "Unit", *map(_name, servers), "Rounds"]
    yield _table(head + (["Prefrontal / vllm-rs", "At most"] if compared else []), rows)
    yield "Medians, with frames per token in brackets. Under 1, the server merged tokens and did less work."


def _throughput(results):
    (case,) = results.cases("throughput")
    rows = []
    for server in results.servers("throughput"):
        figure = _figures(results, "throughput", case, server)
        limits = ", ".join(dict.fromkeys(results.values("throughput", case, server, "limit")))
        rate = [figure("tokens_per_s", 0), figure("frames_per_token", 2), limits or "–"]
        rows.append([_name(server), *rate, _cores(figure), figure("tokens_per_cpu_s", 0)])
    head = ["Tokens a second", "Frames per token", "Limited by", "Cores: front-end, engine, generator"]
    yield _table(["Server", *head, "Implied for one full core"], rows)
    yield "Unless the limit is the front-end, tokens a second is only a lower bound."


def _latency(results):
    spreads = {
        "first_token": "First token",
        "between_tokens": "Gap between tokens",
        "token_delay": "Delay of each token",
        "long_first_token": "Long prompt's first token",
    }
    rows = []
    for case in results.cases("latency"):
        for server in results.servers("latency"):
            figure = _figures(results, "latency", case, server)
            times = [f"{figure(f'{each}_p50_ms')} / {figure(f'{each}_p99_ms')}" for each in spreads]
            load = [figure("frames_per_token", 2), figure("engine_tokens_per_s", 0)]
            rows.append([case, _name(server), *(time.replace("– / –", "–") for time in times), *load])
    yield _table(["Load", "Server", *spreads.values(), "Frames per token", "Tokens a second"], rows)
    yield "Milliseconds at p50 / p99, without the time spent in the engine."


def _memory(results):
    (case,) = results.cases("memory")
    rows = []
    for server in results.servers("memory"):
        figure = _figures(results, "memory", case, server)
        rows.append([_name(server), figure("kib_per_stream"), figure("streams", 0), figure("idle_mib", 0)])
    yield _table(["Server", "KiB for each open stream", "Streams counted", "MiB when idle"], rows)


def _length(results):
    cases, rows = results.cases("length"), []
    for server in results.servers("length"):
        short, long = (results.median("length", cases[at], server, "cpu_us_per_token") for at in (0, -1))
        growth = ratio(long, short) if len(cases) > 1 else None
        costs = [_with_frames(results, "length", case, server, "cpu_us_per_token") for case in cases]
        verdict = _verdict(growth, 1 - _LENGTH_TOLERANCE, 1 + _LENGTH_TOLERANCE)
        rows.append([_name(server), *costs, _number(growth, 2), verdict])
    yield _table(["Server", *(f"{case} tokens" for case in cases), "Ratio", "Within 20%"], rows)
    yield "µs a token, with frames per token in brackets."


def _failure(run):
    place = ", ".join(filter(None, (_name(run["server"]), run["section"], run["case"])))
    return f"- {place}: {' '.join(run['error'].split())}"


def _figures(results, section, case, server):
    return lambda figure, digits=1: _number(results.median(section, case, server, figure), digits)


def _with_frames(results, section, case, server, name):
    if not results.values(section, case, server, name):
        return "failed" if results.select(section=section, case=case, server=server) else "–"
    figure = _figures(results, section, case, server)
    return f"{figure(name, 2 if name == 'cpu_ms_per_request' else 1)} ({figure('frames_per_token', 2)})"


def _cores(figure):
    return ", ".join(figure(f"{party}_cores", 2) for party in ("frontend", "engine", "generator"))


def _verdict(value, least, most):
    if value is None:
        return "–"
    return "met" if least <= value <= most else "**missed**"


def _number(value, digits):
    return "–" if value is None else f"{value:z,.{digits}f}"


def _name(server):
    return SERVERS.get(server, server)


def _table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
