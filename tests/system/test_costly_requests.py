"""Costly schemas and grammars on vLLM's scheduler, which follows each grammar as the stub engine does not."""

import contextlib
import json
import threading

import psutil
import pytest

from tests.grammar.costly import NESTING, REQUESTS, chat, outputs
from tests.support.chat import CHAT
from tests.support.replay import saying
from tests.support.server import Server
from tests.support.templates import XML_TEMPLATE

pytestmark = pytest.mark.slow

MAX_BYTES = 250 * 10**6


@pytest.fixture(scope="module")
def server():
    with Server.replay(*XML_TEMPLATE, "--max-model-len", 65536, "--max-num-seqs", 256) as server:
        yield server.wait_ready()


@contextlib.contextmanager
def memory_growth(server):
    """Samples of the bytes that the server's processes have gained. A fork counts with its own pages only."""
    root = psutil.Process(server.process.pid)
    before = {process: process.memory_info().rss for process in [root, *server.descendants()]}
    samples, done = [0], threading.Event()

    def grown(process):
        if process in before:
            return process.memory_info().rss - before[process]
        return process.memory_full_info().uss

    def watch():
        while not done.wait(0.05):
            with contextlib.suppress(psutil.Error):
                samples.append(sum(map(grown, [root, *server.descendants()])))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


@pytest.mark.parametrize("name", REQUESTS)
def test_a_costly_request_is_served_or_refused_within_its_memory(server, name):
    body, engines = json.dumps(REQUESTS[name]()), server.engines()
    with memory_growth(server) as samples:
        response = server.http.post(CHAT, content=body)
    assert response.status_code in (200, 400, 413), response.text
    assert max(samples) < MAX_BYTES
    server.post(CHAT, **chat("{}", response_format={"type": "json_object"}))
    assert server.engines() == engines


def test_a_neighbour_takes_steps_that_slow_masks_sit_out(server):
    """In step with the 64 choices, the neighbour would have a token for each of theirs, and not end first."""
    body = outputs(" a" * 50, n=64, grammar=NESTING) | {"stream": True}
    with server.http.stream("POST", CHAT, json=body) as slow:
        lines = slow.iter_lines()
        next(line for line in lines if '" a"' in line)
        assert server.chat(saying(" b" * 60), enable_thinking=False)["usage"]["completion_tokens"] > 60
        assert server.metric("prefrontal_open_sequences") > 0
