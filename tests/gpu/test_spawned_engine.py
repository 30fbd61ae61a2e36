"""On a GPU, an engine that doesn't run in the host is spawned, and inherits nothing of ours."""

import pytest

from tests.support.chat import CHAT
from tests.support.client import wait_until
from tests.support.replay import saying
from tests.support.server import Server, is_running

pytestmark = pytest.mark.slow


def test_it_has_our_plug_ins_hides_its_traceback_and_leaves_nothing(tmp_path_factory):
    temp = tmp_path_factory.mktemp("t")  # Short, since a socket's path has 107 bytes at most.
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with Server.replay("--resume-timeout", 0, env=variables | {"TMPDIR": str(temp)}) as server:
        reply = server.wait_ready().chat(saying("{}"), response_format={"type": "json_object"})
        assert reply["choices"][0]["message"]["content"] == "{}"
        family = server.descendants()
        assert server.engines()[0].ppid() != server.process.pid
        assert server.http.post(CHAT, json={"messages": saying("a b c", crash=0)}).status_code == 503
        wait_until(lambda: "Starting it again" in server.log)
        assert "the script asked the engine to crash" in server.log and "Traceback" not in server.log
    wait_until(lambda: not any(map(is_running, family)))
    assert not list(temp.glob("p[ry]*"))  # Ours, and those of Python's `multiprocessing`.
