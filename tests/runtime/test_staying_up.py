"""One server's life, in order: it starts, takes load, loses its engine in three ways, and drains.

With `-s`, the tests print the figures that docs/operations.md quotes.
"""

import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.chat import CHAT
from tests.support.load import run_streams
from tests.support.replay import saying
from tests.support.server import Server, is_running, wait_until


@pytest.fixture(scope="module")
def server():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    flags = ("--max-num-seqs", 1024, "--engine-stall-timeout", 5, "--shutdown-timeout", 12)
    with Server.replay(*flags, step_ms=5) as server:
        yield server


def assert_alive_but_not_ready(server, code):
    assert server.http.get("/health").status_code == 200
    assert server.metric("prefrontal_ready") == 0
    chat = server.http.post(CHAT, json={"messages": saying("a")})
    for response in (chat, server.http.get("/ready"), server.http.get("/v1/models")):
        assert (response.status_code, response.json()["error"]["code"]) == (503, code)
        assert int(response.headers["retry-after"]) > 0


def test_the_port_answers_while_the_model_loads(server):
    assert_alive_but_not_ready(server, "model_loading")
    server.wait_ready()
    for said in ("Device      replay", "Family      hermes", "32768 tokens", f"curl {server.url}/v1/chat"):
        assert said in server.log


def test_a_thousand_streams_with_random_disconnects(server):
    server.wait_ready()
    process, megabytes = psutil.Process(server.process.pid), []
    files = process.num_fds()
    for _ in range(3):
        endings = run_streams(server.port, 1000, repeat=4, leaving=0.3)
        assert endings.keys() == {"exact", "left"}
        wait_until(lambda: server.is_idle() and process.num_fds() <= files + 2)
        megabytes.append(process.memory_info().rss // 2**20)
    print(f"\n{dict(endings)}; resident MB after each round: {megabytes}")
    assert megabytes[2] - megabytes[0] < 16


def crash(server):
    assert server.http.post(CHAT, json={"messages": saying("a b c", crash=1)}).status_code == 503


FAULTS = {
    "crash": crash,
    "SIGKILL": lambda server: server.engines()[0].kill(),
    "SIGSTOP": lambda server: server.engines()[0].suspend(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_engine_is_lost_under_load_and_comes_back(server, fault):
    server.wait_ready()
    (engine,), restarts = server.engines(), server.metric("prefrontal_engine_restarts_total")
    with ThreadPoolExecutor() as pool:
        load = pool.submit(run_streams, server.port, 64, repeat=1000)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 64)
        began = time.monotonic()
        FAULTS[fault](server)
        assert load.result().keys() <= {"failed", "refused"}
    told = time.monotonic() - began
    assert_alive_but_not_ready(server, "engine_unavailable")
    assert server.is_idle()
    server.wait_ready()
    print(f"\n{fault}: clients told after {told:.1f} s, serving after {time.monotonic() - began:.0f} s")
    assert run_streams(server.port, 4, repeat=2) == {"exact": 4}
    assert server.metric("prefrontal_engine_restarts_total") == restarts + 1
    assert not is_running(engine)
    assert "Traceback" not in server.log


def test_sigterm_lets_streams_finish_until_the_timeout(server):
    server.wait_ready()
    family = server.descendants()
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(run_streams, server.port, 2, repeat=1500)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        short = pool.submit(run_streams, server.port, 3, repeat=35)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 5)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not server.is_ready())
        assert_alive_but_not_ready(server, "shutting_down")
        assert (short.result(), endless.result()) == ({"exact": 3}, {"failed": 2})
    assert server.process.wait(60) == 0
    wait_until(lambda: not any(map(is_running, family)), 10)
