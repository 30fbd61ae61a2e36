"""How the command starts, refuses to start, and dies."""

import re
import socket
import subprocess
import sys

import httpx
import pytest
import trustme

from tests.support.chat import CHAT
from tests.support.client import trusting, wait_until
from tests.support.replay import saying
from tests.support.server import COMMAND, Server, environment, is_running
from tests.support.templates import SMOLLM2


def refusal(*arguments, **variables):
    """The one line that a start which must fail ends with."""
    command = [COMMAND, "serve", *map(str, arguments)]
    result = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("prefrontal: ")]
    return line


def test_nothing_heavy_is_imported_before_the_port_opens():
    code = "import sys, app.cli, app.cli.flags, app.runtime.serve, app.runtime.front_end; "
    code += "import app.engine.launch.supervisor; "
    code += "print({'vllm', 'torch', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_help_names_the_flags():
    text = subprocess.check_output([COMMAND, "serve", "--help"], text=True)
    assert all(flag in text for flag in ("--port", "--chat-template", "--max-model-len", "PREFRONTAL_"))


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in refusal(SMOLLM2, "--port", port)


def test_an_unknown_parser():
    assert "hermes" in refusal(SMOLLM2, "--port", 0, "--tool-call-parser", "hermez")


@pytest.mark.slow
def test_what_stops_one_of_several_front_ends_from_starting():
    flags = ("--port", 0, "--api-server-count", 2, "--middleware", "nowhere.thing")
    assert "nowhere.thing" in refusal(SMOLLM2, *flags)


@pytest.mark.slow
def test_a_wrong_model_name():
    assert "'nobody/nothing' is not" in refusal("nobody/nothing", "--port", 0, HF_HUB_OFFLINE="1")


@pytest.mark.slow
def test_device_cuda_does_not_fall_back():
    assert "no GPU" in refusal(SMOLLM2, "--port", 0, "--device", "cuda", CUDA_VISIBLE_DEVICES="-1")


@pytest.mark.slow
def test_tls_and_giving_up(tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    flags = ("--ssl-certfile", tmp_path / "tls.pem", "--max-engine-restarts", 0, "--api-key", "sk-secret")
    with Server.replay(*flags, verify=trusting(authority), key="sk-secret") as server:
        assert server.wait_ready().url.startswith("https://")
        events = server.events(CHAT, messages=saying(" a", repeat=500, crash=400))
        assert events[-1]["error"]["code"] == "engine_unavailable"
        assert server.process.wait(60) == 1
        assert "Giving up" in server.log
        assert "sk-secret" not in server.log + str(server.request_log)


@pytest.mark.slow
def test_a_file_that_is_no_certificate_is_named():
    assert f"--ssl-certfile {__file__}: " in refusal(SMOLLM2, "--port", 0, "--ssl-certfile", __file__)


@pytest.mark.slow
def test_the_render_port_is_plain_beside_tls_and_several_front_ends(tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    flags = ("--ssl-certfile", tmp_path / "tls.pem", "--api-key", "sk-a", "--api-server-count", 2)
    with Server.replay(*flags, "--render-port", 0, verify=trusting(authority), key="sk-a") as server:
        port = re.search(r"Port (\d+) gives token ids", server.wait_ready().log)[1]
        url, body = f"http://127.0.0.1:{port}{CHAT}/render", {"messages": saying("a")}
        expected = {"token_ids": server.post(f"{CHAT}/render", **body)["token_ids"]}
        assert all(httpx.post(url, json=body, trust_env=False).json() == expected for _ in range(8))
        server.process.terminate()
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_sigkill_while_the_model_loads_leaves_no_orphan():
    with Server.replay() as server:
        (engine,) = wait_until(server.engines, 300)
        family = server.descendants()
        engine.suspend()
        server.process.kill()
        wait_until(lambda: not any(map(is_running, family)))
