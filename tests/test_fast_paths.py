"""With any fast path turned off, a client gets the same bytes and Prometheus the same counts."""

import re

import pytest

from tests.support.chat import CHAT, PUT
from tests.support.local_server import LocalServer, on_loop
from tests.support.plain_paths import FAST_PATHS, without
from tests.support.protocols import MESSAGES, RESPONSES
from tests.support.replay import say, saying

CALL = '<tool_call>\n{"name": "put", "arguments": {"path": "a 🦜\\n", "n": 12}}\n</tool_call>'
OUTPUT = f'<think>\n100% "sure"\u2028é\n</think>\n\nSaving %b \\ 🦜.{CALL}{CALL}'
FUNCTION = PUT["function"]
REQUESTS = [
    (CHAT, {"messages": saying(OUTPUT), "tools": [PUT], "stream_options": {"include_usage": True}}),
    (CHAT, {"messages": saying(OUTPUT, step=3), "tools": [PUT], "logprobs": True, "top_logprobs": 3}),
    (CHAT, {"messages": saying(OUTPUT), "logprobs": True, "max_tokens": 9, "stop_token_ids": [7]}),
    (CHAT, {"messages": saying(OUTPUT), "allowed_token_ids": []}),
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


@pytest.fixture(scope="module")
def server():
    # A backlog merges steps into fewer frames, and whether one arises is up to the clock.
    with pytest.MonkeyPatch.context() as patch, LocalServer("--served-model-name", '50% "-"') as server:
        patch.setattr("app.engine.client.dispatch._BACKLOG_STEPS", 10**9)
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


@pytest.fixture(scope="module")
def expected(server):
    replies, counts = observe(server)
    assert [status for status, _ in replies] == [200] * 6 + [400] * 2 + [200] * 6
    assert all(counts)
    return replies, counts


@pytest.mark.sampled(3)
@pytest.mark.parametrize("fast_path", FAST_PATHS)
def test_the_plain_way_gives_the_same(server, expected, fast_path):
    with without(fast_path):
        assert observe(server) == expected
