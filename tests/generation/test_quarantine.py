"""Requests that kill the engine, under the real supervisor and over stub engines."""

import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from tests.support.chat import CHAT, whole
from tests.support.client import wait_until
from tests.support.load import run_streams
from tests.support.replay import saying
from tests.support.supervised_server import SupervisedServer

QUARANTINED = "prefrontal_quarantined_requests_total"


@pytest.fixture
def server():
    """Two restarts in a row are all that the search for a culprit may need."""
    with SupervisedServer("--max-engine-restarts", 2, "--engine-stall-timeout", 0.5) as server:
        yield server
        assert not server.has_given_up.is_set()


def resend(server, **body):
    """As a client in a loop does. Returns the first error that is not a 503."""

    def attempt():
        response = server.http.post(CHAT, json=body)
        return response.status_code != 503 and (response.status_code, response.json()["error"]["code"])

    return wait_until(attempt)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("by", "crash"), [("raise", -1), ("exit", 0), ("kill", 50), ("hang", 50)])
def test_the_culprit_is_found_in_two_more_restarts_and_harms_no_other(by, crash):
    flags = ("--engine-stall-timeout", 0.5) if by == "hang" else ()
    with SupervisedServer(*flags) as server, ThreadPoolExecutor() as pool:
        before = server.metric(QUARANTINED)
        others = pool.submit(run_streams, server.port, 3, repeat=25)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 3)
        poison = saying(" a", repeat=99, crash=crash, by=by)
        for _ in range(3):
            assert resend(server, messages=poison) == (400, "request_quarantined")
        assert others.result() == {"exact": 3}
        assert (server.restarts, server.metric(QUARANTINED)) == (3, before + 1)
        assert server.is_idle()


def test_it_is_refused_in_any_form_for_a_while_and_sdks_do_not_retry(server, monkeypatch):
    poison = saying(" a", repeat=99, crash=5)
    assert server.events(CHAT, messages=poison, max_tokens=50)[-1]["error"]["code"] == "request_quarantined"
    server.wait_ready()
    refusals = server.metric("prefrontal_rejections_total", reason="request_quarantined")
    request = {"model": server.model, "messages": poison, "max_tokens": 50}
    with pytest.raises(openai.BadRequestError, match="crash or hang"):
        server.openai.with_options(max_retries=2).chat.completions.create(**request)
    with pytest.raises(anthropic.BadRequestError, match="crash or hang"):
        thinking = {"type": "adaptive"}
        server.anthropic.with_options(max_retries=2).messages.create(**request, thinking=thinking)
    assert server.metric("prefrontal_rejections_total", reason="request_quarantined") == refusals + 2
    assert whole(server, poison, max_tokens=3)["content"] == " a a a"

    later = time.monotonic() + 3601
    monkeypatch.setattr("app.engine.quarantine.time", type("Clock", (), {"monotonic": lambda: later}))
    restarts = server.restarts
    assert resend(server, **request) == (400, "request_quarantined")
    assert server.restarts > restarts


def test_different_poisons_do_not_make_the_server_give_up(server):
    for number in range(4):
        server.wait_ready()
        server.http.post(CHAT, json={"messages": saying(f"Poison {number}", crash=0)})
    server.wait_ready()


def test_one_whose_client_leaves_while_the_engine_hangs_is_found(server):
    body = {"messages": saying("a", crash=0, by="hang")}

    def is_refused():
        try:
            return server.http.post(CHAT, json=body, timeout=0.2).status_code == 400
        except httpx.ReadTimeout:
            return False

    wait_until(is_refused)
    assert server.restarts == 3


def test_two_culprits_at_once():
    with SupervisedServer() as server, ThreadPoolExecutor() as pool:
        prompts = [saying(word, repeat=400, crash=300) for word in (" a", " b")]
        replies = [pool.submit(resend, server, messages=each) for each in prompts]
        assert [each.result() for each in replies] == [(400, "request_quarantined")] * 2


def test_an_engine_that_dies_of_anything_convicts_nobody(monkeypatch):
    with SupervisedServer("--max-engine-restarts", 4) as server:
        before = server.metric(QUARANTINED)
        monkeypatch.setattr("tests.replay.replay_script.NO_SCRIPT", {"crash": 0})
        body = {"messages": [{"role": "user", "content": "Hello"}]}
        wait_until(lambda: server.http.post(CHAT, json=body) and server.has_given_up.is_set())
        assert server.metric(QUARANTINED) == before
