"""The most tokens a second that a front-end delivers before it falls behind."""

import os
import statistics

from benchmarks.load import STEP_MS, Load
from benchmarks.timing import Window, frames_per_token

FIRST_STREAMS, MAX_STREAMS = 128, 2000
_BUSY = 0.85  # of a core, or of the machine
_NEARLY_ALL = 0.95


async def measure_throughput(server, quick):
    levels = []
    for _ in range(3 if quick else 8):
        if not (streams := next_streams(levels)):
            break
        levels.append(await _measure_level(server, streams, seconds=1 if quick else 2))
    return summarize(levels) | {"trials": levels}


def next_streams(levels):
    """Doubles until something gives way, then halves the gap down to 7%. None ends the search."""
    good = max((level["streams"] for level in levels if not level["limit"]), default=0)
    bad = min((level["streams"] for level in levels if level["limit"]), default=None)
    if bad is None:
        return None if good == MAX_STREAMS else min(MAX_STREAMS, 2 * good or FIRST_STREAMS)
    return (good + bad) // 2 if bad - good > max(4, 0.07 * bad) else None


async def _measure_level(server, streams, seconds):
    with Load(server) as load:
        await load.begin(streams, seconds)
        window = await load.watch(seconds)
        traces = await load.finish()
    held = [traces[stream] for stream in load.held]
    window = window.while_open(held)
    middle = (window.start + window.end) / 2
    level = {
        "streams": streams,
        "engine_tokens_per_s": window.rate(trace.left for trace in held),
        "tokens_per_s": window.rate(trace.received for trace in held),
        "frames_per_token": frames_per_token(held, window),
        "late_delay_ms": _median_delay_ms(held, Window(middle, window.end)),
        **window.cores(),
    }
    return level | {"limit": find_limit(level, len(os.sched_getaffinity(0)))}


def _median_delay_ms(traces, window):
    delays = [delay for trace in traces for delay in trace.delays(window)]
    return statistics.median(delays) * 1e3 if delays else None


def kept_up(level):
    """Tokens arrive as fast as the engine writes them, each in its own frame, at most two steps late."""
    return (
        level["tokens_per_s"] >= _NEARLY_ALL * level["engine_tokens_per_s"]
        and level["frames_per_token"] >= _NEARLY_ALL
        and level["late_delay_ms"] is not None
        and level["late_delay_ms"] <= 2 * STEP_MS
    )


def find_limit(level, cores):
    """Who gave way, if anyone."""
    if kept_up(level):
        asked = level["streams"] * 1000 / STEP_MS
        return "engine" if level["engine_tokens_per_s"] < _NEARLY_ALL * asked else None
    if level["generator_cores"] >= _BUSY:
        return "load generator"
    used = level["frontend_cores"] + level["engine_cores"] + level["generator_cores"]
    if level["frontend_cores"] < _BUSY and used >= _BUSY * cores:
        return "shared cores"
    return "front-end" if level["frontend_cores"] >= _BUSY else "unclear"


def summarize(levels):
    """The highest load level that kept up, and who gave way next."""
    failed = sorted((level for level in levels if level["limit"]), key=lambda level: level["streams"])
    limit = failed[0]["limit"] if failed else "none found"
    best = max(filter(kept_up, levels), key=lambda level: level["tokens_per_s"], default=None)
    if best is None:
        return {"limit": limit}
    implied = best["tokens_per_s"] / best["frontend_cores"] if best["frontend_cores"] else None
    return best | {"limit": limit, "tokens_per_cpu_s": implied}
