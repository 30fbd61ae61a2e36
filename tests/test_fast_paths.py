"""With any fast path turned off, a client gets the same bytes and Prometheus the same counts.

Each case also shows that the requests take its fast path while it is on, and don't while it is off.
"""

import re
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any, NamedTuple
from unittest.mock import patch

import pytest

from tests.support.chat import CHAT, PUT
from tests.support.local_server import LocalServer, on_loop
from tests.support.plain_paths import FAST_PATHS, without
from tests.support.protocols import MESSAGES, RESPONSES
from tests.support.replay import say, saying

CALL = '<tool_call>\n{"name": "put", "arguments": {"path": "a 🦜\\n", "n": 12}}\n</tool_call>'
OUTPUT = f'<think>\n100% "sure"\u2028é\n</think>\n\nSaving %b \\ 🦜.{CALL}{CALL}'
FUNCTION = PUT["function"]
# Long enough to be looked up as a resent body. Like every request, it is sent twice.
HISTORY = [{"role": role, "content": "Tide tables. " * 40} for role in ("user", "assistant") * 6]
REQUESTS = [
    (CHAT, {"messages": saying(OUTPUT), "tools": [PUT], "stream_options": {"include_usage": True}}),
    (CHAT, {"messages": saying(OUTPUT, step=3), "tools": [PUT], "logprobs": True, "top_logprobs": 3}),
    (CHAT, {"messages": saying(OUTPUT), "logprobs": True, "max_tokens": 9, "stop_token_ids": [7]}),
    (CHAT, {"messages": saying(OUTPUT), "allowed_token_ids": []}),
    (CHAT, {"messages": [*HISTORY, *saying(OUTPUT)], "tools": [PUT], "return_token_ids": True}),
    ("/v1/completions", {"prompt": say(OUTPUT), "logprobs": 2, "max_tokens": 40}),
    (RESPONSES, {"input": saying(OUTPUT), "tools": [{"type": "function", **FUNCTION}]}),
    (MESSAGES, {"messages": saying(OUTPUT), "tools": [FUNCTION], "max_tokens": 200}),
]
COUNTS = (
    "vllm:generation_tokens_total",
    "vllm:prompt_tokens_total",
    "vllm:inter_token_latency_seconds_count",
    "vllm:request_success_total",
    "prefrontal_rejections_total",
)
# Ids and times.
VARYING = re.compile(rb"[0-9a-f]{24,32}|\b[0-9]{10}\b")


class Call(NamedTuple):
    arguments: tuple
    result: Any


def any_result(calls):
    return any(call.result for call in calls)


def any_result_reused(calls):
    return len({id(call.result) for call in calls}) < len(calls)


def any_history_found(calls):
    return any(known.sent for _, (_, known) in calls)


def any_steps_together(calls):
    return any(len(steps) > 1 for (_, _, steps), _ in calls)


def any_gaps_together(calls):
    """Whether a bucket took more values at once than there are requests, which only steps can give."""
    return any(end - start > 2 * len(REQUESTS) for (_, _, start), end in calls)


# For each fast path, a function to watch, and what its calls look like if the path was taken.
EVIDENCE = {
    "socket writer": ("app.api.http.frame_writers.SocketWriter.flush", bool),
    "batched writes": ("app.api.http.frame_writers._flush_all", bool),
    "direct routing": ("app.api.http.routing.DirectRouting._route_for", any_result),
    "prebuilt events": ("app.api.chat.encoder._PrebuiltChunk.fill", bool),
    "pass-through": ("app.generation.delta_builder.DeltaBuilder.pass_through", any_result),
    "resent bodies": ("app.api.fields.parsing._History._find", any_history_found),
    "inline planning": ("app.generation.preparing._plan_inline", any_result),
    "prototypes": ("app.engine.client.inputs.Inputs._prototype", any_result_reused),
    "batched metrics": ("app.engine.client.stats.Stats._record_steps", any_steps_together),
    "shared gaps": ("app.metrics.bisect_right", any_gaps_together),
    "zmq": ("app.engine.client.zmq_fastpath.ZmqFastPath._receive", bool),
}


@contextmanager
def recording(target):
    """Gives a list to which each call of the function `target` is added."""
    function, calls = resolve_name(target), []

    def record(*arguments, **options):
        calls.append(Call(arguments, result := function(*arguments, **options)))
        return result

    with patch(target, record):
        yield calls


@pytest.fixture(scope="module")
def server():
    # A backlog merges steps into fewer frames, and whether one arises is up to the clock.
    with pytest.MonkeyPatch.context() as monkeypatch, LocalServer("--served-model-name", '50% "-"') as server:
        monkeypatch.setattr("app.engine.client.dispatch._BACKLOG_STEPS", 10**9)
        yield server


def observe(server):
    on_loop(server.core.detach())
    on_loop(server.core.attach())
    before = [server.metric(name) for name in COUNTS]
    replies = []
    for path, body in REQUESTS:
        for stream in (False, True):
            response = server.http.post(path, json=body | {"stream": stream})
            replies.append((response.status_code, VARYING.sub(b"_", response.content)))
    return replies, [server.metric(name) - count for name, count in zip(COUNTS, before, strict=True)]


def observe_with_evidence(server, fast_path):
    """What `observe` gives, and whether the fast path was taken."""
    target, was_taken = EVIDENCE[fast_path]
    with recording(target) as calls:
        return observe(server), was_taken(calls)


@pytest.mark.parametrize("fast_path", FAST_PATHS)
@pytest.mark.sampled(4)
def test_the_plain_way_gives_the_same(server, fast_path):
    (replies, counts), was_taken = observe_with_evidence(server, fast_path)
    assert [status for status, _ in replies] == [200] * 6 + [400] * 2 + [200] * 8
    assert all(counts)
    assert was_taken
    with without(fast_path):
        plain, was_taken = observe_with_evidence(server, fast_path)
    assert not was_taken
    assert plain == (replies, counts)
