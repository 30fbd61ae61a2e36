"""Many replies at once, in every protocol, streamed and not."""

from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.chat import PUT, streamed, whole
from tests.support.client import Client, wait_until
from tests.support.protocols import MESSAGES, RESPONSES, comparable, fold_message, fold_response, named_events
from tests.support.replay import say, saying

# About 600 tokens.
_LONG = "The tide turns, señor 🦜. " * 50
_THOUGHT = f"<think>\n{_LONG}\n</think>\n\nHigh water."
_CALL = f'<tool_call>\n{{"name": "put", "arguments": {{"path": "{_LONG}"}}}}\n</tool_call>'
_JSON = {
    "messages": saying(f'<think>\nHm.\n</think>\n\n{{"a": "{_LONG}"}}'),
    "response_format": {"type": "json_object"},
}
_RESPONSE = {"input": say(_THOUGHT)}
_MESSAGE = {"messages": saying(_THOUGHT), "max_tokens": 9000}
_COMPLETION = {"prompt": say(_LONG), "max_tokens": 500, "logprobs": 1}


def _chat_kinds(send):
    return [
        lambda client: send(client, saying(_THOUGHT)),
        lambda client: send(client, saying(_CALL), tools=[PUT]),
        lambda client: send(client, saying(_LONG + "END and more"), logprobs=True, stop="END"),
        lambda client: send(client, **_JSON),
        lambda client: send(client, saying(_LONG * 3, step=3), bad_words=["gull"]),
    ]


_KINDS = [
    *_chat_kinds(whole),
    *_chat_kinds(streamed),
    lambda client: client.post("/v1/completions", **_COMPLETION)["choices"],
    lambda client: "".join(
        each["choices"][0]["text"] for each in client.events("/v1/completions", **_COMPLETION)
    ),
    lambda client: comparable(client.post(RESPONSES, **_RESPONSE)),
    lambda client: comparable(fold_response(named_events(client, RESPONSES, **_RESPONSE))),
    lambda client: comparable(client.post(MESSAGES, **_MESSAGE)),
    lambda client: comparable(fold_message(named_events(client, MESSAGES, **_MESSAGE))),
]


def mixed_replies(server, count):
    """There are 16 kinds of request, taken in turn."""
    client = Client(server.url)
    unbounded = httpx.Limits(max_connections=None)
    with (
        httpx.Client(base_url=server.url, timeout=600, trust_env=False, limits=unbounded) as client.http,
        ThreadPoolExecutor(count) as pool,
    ):
        return list(pool.map(lambda number: _KINDS[number % len(_KINDS)](client), range(count)))


def await_progress(server, count, tokens=60):
    """Until `count` sequences are running, and each has since written about this many tokens."""
    wait_until(lambda: server.metric("vllm:num_requests_running") == count)
    goal = server.metric("vllm:generation_tokens_total") + count * tokens
    wait_until(lambda: server.metric("vllm:generation_tokens_total") >= goal)
