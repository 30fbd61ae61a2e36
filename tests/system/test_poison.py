"""Requests that kill the replay engine, under two front-ends. Each costs three restarts."""

import itertools
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.chat import CHAT
from tests.support.client import wait_until
from tests.support.load import run_streams
from tests.support.replay import saying
from tests.support.server import Server

pytestmark = pytest.mark.slow

_ADDRESSES = (f"192.0.2.{number}" for number in itertools.count(1))


@pytest.fixture(scope="module")
def server():
    flags = ("--api-server-count", 2, "--max-num-seqs", 256, "--engine-stall-timeout", 5)
    flags += ("--shutdown-timeout", 2, "--forwarded-allow-ips", "127.0.0.1")
    with Server.replay(*flags, step_ms=5) as server:
        yield server.wait_ready()


def new_sender(server):
    """Posts messages, each time on a new connection, which either front-end may accept."""
    options = {"headers": {"x-forwarded-for": next(_ADDRESSES)}, "trust_env": False, "timeout": 600}
    return lambda messages: httpx.post(server.url + CHAT, json={"messages": messages}, **options)


@pytest.mark.parametrize(
    ("count", "crash", "by"), [(256, 100, "raise"), (32, 100, "kill"), (32, 0, "exit"), (32, -1, "hang")]
)
def test_it_harms_only_itself(server, count, crash, by):
    post = new_sender(server)

    def send():
        response = post(saying(" a", repeat=200, crash=crash, by=by))
        return response.status_code != 503 and response.json()["error"]["code"]

    counted = ("prefrontal_engine_restarts_total", "prefrontal_quarantined_requests_total")
    before = list(map(server.metric, counted))
    with ThreadPoolExecutor() as pool:
        others = pool.submit(run_streams, server.port, count - 1, repeat=100, seconds=600)
        wait_until(lambda: server.metric("vllm:num_requests_running") == count - 1)
        for _ in range(10):
            assert wait_until(send, 600) == "request_quarantined"
        assert others.result() == {"exact": count - 1}
    assert list(map(server.metric, counted)) == [before[0] + 3, before[1] + 1]
    wait_until(server.is_idle)


def test_a_sender_of_varied_fatal_requests_is_held_off_in_both_front_ends(server):
    post, statuses = new_sender(server), []
    with ThreadPoolExecutor() as pool:
        others = pool.submit(run_streams, server.port, 6, repeat=200, seconds=900)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 6)
        for _ in range(15):
            server.wait_ready()
            statuses.append(post(saying(secrets.token_hex(4), crash=0)).status_code)
        assert others.result() == {"exact": 6}
    assert statuses == [503] * 3 + [429] * 12
    assert server.metric("prefrontal_held_off_senders_total") == 1
    assert "is held off for 60 s" in server.log


def test_replies_outlive_sigterm_to_the_engine_but_not_the_servers_shutdown(server):
    with ThreadPoolExecutor() as pool:
        for stop_server, expected in ((False, {"exact": 8}), (True, {"failed": 8})):
            load = pool.submit(run_streams, server.port, 8, repeat=60)
            wait_until(lambda: server.metric("vllm:num_requests_running") == 8)
            server.engines()[0].terminate()
            wait_until(lambda: not server.is_ready())
            if stop_server:
                server.process.send_signal(signal.SIGTERM)
            assert load.result() == expected
    assert server.process.wait(60) == 0
