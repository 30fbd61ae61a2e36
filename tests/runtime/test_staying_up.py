"""One server's life: it starts, takes load, loses its engine in three ways, and drains.

Any test can run alone. The last one ends the server.
"""

import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.chat import CHAT
from tests.support.client import wait_until
from tests.support.load import run_streams
from tests.support.mixed_load import await_progress, mixed_replies
from tests.support.replay import saying
from tests.support.server import Server, is_running


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    flags = ("--max-num-seqs", 1024, "--engine-stall-timeout", 5, "--shutdown-timeout", 12)
    temp = tmp_path_factory.mktemp("t")
    with Server.replay(*flags, step_ms=5, env={"TMPDIR": str(temp)}) as server:
        server.temp = temp
        server.while_loading = answers(server)
        yield server.wait_ready()


def answers(server):
    chat = server.http.post(CHAT, json={"messages": saying("a")})
    others = [chat, server.http.get("/ready"), server.http.get("/v1/models")]
    return server.http.get("/health"), server.metric("prefrontal_ready"), others


def assert_alive_but_not_ready(answers, code):
    health, ready_gauge, others = answers
    assert (health.status_code, ready_gauge) == (200, 0)
    for response in others:
        assert (response.status_code, response.json()["error"]["code"]) == (503, code)
        assert int(response.headers["retry-after"]) > 0


def test_the_port_answers_while_the_model_loads(server):
    assert_alive_but_not_ready(server.while_loading, "model_loading")
    for said in ("Device      replay", "Family      hermes", "32768 tokens", f"curl {server.url}/v1/chat"):
        assert said in server.log


@pytest.mark.slow
def test_a_thousand_streams_with_random_disconnects(server):
    process, megabytes = psutil.Process(server.process.pid), []
    files = process.num_fds()
    for _ in range(3):
        endings = run_streams(server.port, 1000, repeat=4, leaving=0.3)
        assert endings.keys() == {"exact", "left"}
        wait_until(lambda: server.is_idle() and process.num_fds() <= files + 2)
        megabytes.append(process.memory_info().rss // 2**20)
    assert megabytes[2] - megabytes[0] < 16


def crash(server):
    assert server.http.post(CHAT, json={"messages": saying("a b c", crash=0)}).status_code == 503


FAULTS = {
    "crash": crash,
    "SIGKILL": lambda server: server.engines()[0].kill(),
    "SIGSTOP": lambda server: server.engines()[0].suspend(),
}


def read_each(read, listed):
    """A thread or a process may end after it was listed, and is then left out."""
    for each in listed:
        with suppress(FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
            yield read(each)


def held(server):
    process = psutil.Process(server.process.pid)
    # Pools start threads as they are needed, up to a bound.
    names = [Path(f"/proc/{process.pid}/task/{each.id}/comm") for each in process.threads()]
    threads = read_each(Path.read_text, names)
    commands = read_each(psutil.Process.cmdline, server.descendants())
    return {
        "files": process.num_fds(),
        "ZMQ threads": sum(name.startswith("ZMQ") for name in threads),
        "processes": sum("sandbox" not in str(command) for command in commands),
        "folders": len(list(server.temp.iterdir())),
    }


@pytest.mark.parametrize("faults", ["SIGKILL", pytest.param("SIGKILL SIGSTOP crash", marks=pytest.mark.slow)])
def test_256_replies_outlive_the_engine_and_nothing_leaks(server, faults):
    counted = [
        f"prefrontal_{name}_total" for name in ("engine_restarts", "resumed_requests", "quarantined_requests")
    ]
    counts = {name: server.metric(name) for name in counted}
    expected = mixed_replies(server, 16)
    before = held(server)
    with ThreadPoolExecutor() as pool:
        load = pool.submit(mixed_replies, server, 256)
        for fault in faults.split():
            await_progress(server, 256)
            (engine,) = server.engines()
            FAULTS[fault](server)
            wait_until(lambda: not server.is_ready())
            assert_alive_but_not_ready(answers(server), "engine_unavailable")
            assert server.metric("prefrontal_open_sequences") == 256
            server.wait_ready()
            assert not is_running(engine)
        assert load.result() == expected * 16
    # The crash follows a death that nobody caused, so its request is tried alone, in one more restart.
    culprits = faults.count("crash")
    restarts = len(faults.split()) + culprits
    assert [server.metric(name) - counts[name] for name in counted] == [restarts, 256, culprits]
    wait_until(lambda: server.is_idle() and all(held(server)[name] <= before[name] for name in before))
    assert "Traceback" not in server.log


def test_sigterm_lets_streams_finish_until_the_timeout(server):
    family = server.descendants()
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(run_streams, server.port, 2, repeat=1500)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        short = pool.submit(run_streams, server.port, 3, repeat=35)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 5)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not server.is_ready())
        assert_alive_but_not_ready(answers(server), "shutting_down")
        assert (short.result(), endless.result()) == ({"exact": 3}, {"failed": 2})
    assert server.process.wait(60) == 0
    wait_until(lambda: not any(map(is_running, family)))
