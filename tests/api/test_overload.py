"""Bounded admission and slow clients, on a server with tight limits."""

import socket
from contextlib import ExitStack

import pytest

from tests.support.chat import CHAT
from tests.support.client import KEYS, wait_until
from tests.support.local_server import LocalServer
from tests.support.replay import saying

# Hidden reasoning keeps a stream open without filling its buffer.
ENDLESS = {"messages": saying(["<think>", " on" * 15_000], repeat=2), "include_reasoning": False}


@pytest.fixture
def held(keyed):
    with ExitStack() as stack:
        yield lambda **body: stack.enter_context(keyed.open_stream(**body))
    wait_until(keyed.is_idle)


def refusal(response):
    return response.status_code, response.json()["error"]["code"], "retry-after" in response.headers


def test_sequences_are_bounded(keyed, held):
    for _ in range(8):
        held(**ENDLESS)
    wait_until(
        lambda: keyed.metric("vllm:num_requests_waiting") == keyed.metric("vllm:num_requests_running") == 4
    )
    before = keyed.metric("prefrontal_rejections_total", reason="too_many_sequences")
    in_vllms_words = keyed.metric("vllm:admission_rejections_total", reason="max_num_queued_reqs")
    response = keyed.http.post(CHAT, json={**ENDLESS, "stream": True})
    assert refusal(response) == (503, "too_many_sequences", True)
    assert keyed.metric("vllm:admission_rejections_total", reason="max_num_queued_reqs") == in_vllms_words + 1
    wait_until(lambda: keyed.metric("prefrontal_rejections_total", reason="too_many_sequences") == before + 1)


def test_waiting_prompt_tokens_are_bounded(keyed, held):
    held(**ENDLESS, n=4)
    wait_until(lambda: keyed.metric("vllm:num_requests_running") == 4)
    assert held(path="/v1/completions", prompt=[5] * 5000).recv(12) == b"HTTP/1.1 200"
    before = keyed.metric("vllm:admission_rejections_total", reason="max_num_queued_tokens")
    response = keyed.http.post("/v1/completions", json={"prompt": [5] * 1001})
    assert refusal(response) == (503, "too_many_prompt_tokens", True)
    assert keyed.metric("vllm:admission_rejections_total", reason="max_num_queued_tokens") == before + 1


def test_a_keys_cap_holds_that_key_alone(keyed, held):
    capped = {"authorization": f"Bearer {KEYS['capped']}"}
    response = keyed.http.post(CHAT, json={"messages": saying("a"), "n": 3}, headers=capped)
    assert response.headers["x-request-adjusted"] == "n=2"
    assert held(**ENDLESS, n=2, key=KEYS["capped"]).recv(12) == b"HTTP/1.1 200"
    response = keyed.http.post(CHAT, json={"messages": saying("a")}, headers=capped)
    assert refusal(response) == (429, "rate_limit_exceeded", True)
    assert keyed.chat(saying("a"))["choices"][0]["message"]["content"] == "a"


def test_a_silent_stream_is_kept_alive(held):
    connection, received = held(**ENDLESS), b""
    while b": keep-alive\n\n" not in received:
        received += connection.recv(4096) or pytest.fail("the stream ended")


def test_a_reader_that_stops_is_dropped_and_its_generation_aborted(keyed, held):
    dropped = keyed.metric("prefrontal_dropped_clients_total")
    aborted = keyed.metric("vllm:request_success_total", finished_reason="abort")
    held(messages=saying(" on", repeat=30_000, step=5), logprobs=True, top_logprobs=20, receive_buffer=4096)
    wait_until(lambda: keyed.metric("prefrontal_dropped_clients_total") == dropped + 1)
    wait_until(lambda: keyed.metric("vllm:request_success_total", finished_reason="abort") == aborted + 1)


def test_a_sender_that_stops_is_dropped(keyed):
    with socket.create_connection(("127.0.0.1", keyed.port), 60) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nx-api-key: {KEYS['ada']}\r\ncontent-length: 99\r\n\r\n{{"
        connection.sendall(head.encode())
        assert connection.recv(100) == b""


@pytest.mark.slow
def test_bodies_count_from_their_first_byte_until_their_prompt_is_made():
    padded = {"messages": saying("a"), "padding": "x" * 200_000}
    with LocalServer("--max-queued-body-bytes", 300_000) as server:
        with socket.create_connection(("127.0.0.1", server.port), 60) as slow:
            slow.sendall(f"POST {CHAT} HTTP/1.1\r\ncontent-length: 999999\r\n\r\n".encode() + b" " * 200_000)
            wait_until(lambda: server.http.post(CHAT, json=padded).status_code == 503)
            assert refusal(server.http.post(CHAT, json=padded)) == (503, "too_many_body_bytes", True)
            server.chat(saying("a"))
        wait_until(lambda: server.http.post(CHAT, json=padded).status_code == 200)
        with server.open_stream(**padded | ENDLESS) as stream:
            assert stream.recv(12) == b"HTTP/1.1 200"
            server.post(CHAT, **padded)
