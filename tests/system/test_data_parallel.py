"""vLLM's data parallelism on the replay engine: one local engine, and one headless as if on another node."""

import socket
import subprocess

import pytest

from tests.support.client import wait_until
from tests.support.load import run_streams
from tests.support.server import COMMAND, Server, replay_environment
from tests.support.templates import SMOLLM3

pytestmark = pytest.mark.slow


def test_two_front_ends_balance_over_a_local_and_a_headless_engine():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--data-parallel-size", "2", "--data-parallel-size-local", "1"]
    flags += ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", str(port)]
    command = [COMMAND, "serve", SMOLLM3, "--max-model-len", "32768", "--headless", *flags]
    headless = subprocess.Popen([*command, "--data-parallel-start-rank", "1"], env=replay_environment(5))
    try:
        with Server.replay(
            *flags, "--api-server-count", 2, "--engine-stall-timeout", 15, step_ms=5
        ) as server:
            server.wait_ready()
            assert run_streams(server.port, 64, repeat=10, leaving=0.2).keys() == {"exact", "left"}
            wait_until(server.is_idle)
            assert all(server.metric("vllm:generation_tokens_total", engine=engine) > 0 for engine in "01")

            headless.terminate()
            assert headless.wait(60) == 0
            wait_until(lambda: not server.is_ready())
    finally:
        headless.kill()
