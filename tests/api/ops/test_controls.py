from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tests.support.chat import CHAT
from tests.support.client import wait_until
from tests.support.operated import PLAIN
from tests.support.replay import saying
from tests.support.supervised_server import SupervisedServer

ROUTES = [
    *(("POST", path) for path in ("/reset_prefix_cache", "/pause", "/resume", "/sleep", "/wake_up")),
    *(("POST", path) for path in ("/reset_mm_cache", "/reset_encoder_cache")),
    *(("GET", path) for path in ("/is_paused", "/is_sleeping")),
]


@pytest.fixture
def server(operated, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    yield operated
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    operated.core.stub.controls.refusals.clear()
    operated.post("/wake_up")


def code(response):
    return response.json()["error"]["code"]


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_each_needs_the_switch_and_an_admin_key(server, monkeypatch, method, path):
    assert server.http.request(method, path, headers=PLAIN).status_code == 403
    monkeypatch.delenv("VLLM_SERVER_DEV_MODE")
    assert "VLLM_SERVER_DEV_MODE=1" in server.http.request(method, path).text


@pytest.mark.parametrize(
    ("stop", "asks", "go_on", "reason"),
    [
        ("/pause", "/is_paused", "/resume", "engine_paused"),
        ("/sleep", "/is_sleeping", "/wake_up", "engine_asleep"),
    ],
)
def test_replies_end_with_an_error_and_the_server_is_not_ready(server, stop, asks, go_on, reason):
    with server.http.stream(
        "POST", CHAT, json={"messages": saying("on ", repeat=30_000), "stream": True}
    ) as reply:
        server.post(stop)
        assert reason in reply.read().decode()[-300:]
    assert server.http.get(asks).json() == {asks[1:]: True}
    assert code(server.http.get("/ready")) == code(server.http.get("/ping")) == reason
    assert code(server.http.post(CHAT, json={"messages": saying("a")})) == reason
    assert server.metric("vllm:engine_sleep_state", sleep_state="weights_offloaded") == (stop == "/sleep")
    assert server.openai.models.list().data
    assert server.post("/tokenize", prompt="a")["count"] == 1

    server.post(go_on)
    assert server.is_ready()
    assert server.chat(saying("Back"))["choices"][0]["message"]["content"] == "Back"


@pytest.mark.parametrize("stop", ["/pause?mode=keep", "/sleep?level=0&mode=keep"])
def test_requests_are_held_on_request(server, stop):
    server.post(stop)
    assert not server.is_ready()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.chat, saying("Held"))
        wait_until(lambda: server.http.get("/load").json()["server_load"] == 1)
        server.post("/resume")
        assert held.result()["choices"][0]["message"]["content"] == "Held"


def test_nothing_runs_without_all_of_its_memory(server, monkeypatch):
    assert server.http.post("/sleep?level=3").json()["error"]["param"] == "level"
    server.post("/sleep")
    server.post("/pause?mode=keep")
    assert server.post("/wake_up?tags=weights") == {"status": "sleeping", "tags": ["weights"]}
    assert server.http.post("/resume").status_code == 409
    assert code(server.http.get("/ready")) == "engine_asleep"
    assert server.post("/wake_up?tags=kv_cache")["status"] == "awake"


def test_a_call_that_the_engine_refuses_changes_nothing(server):
    server.core.stub.controls.refusals["sleep"] = "Not now"
    assert server.http.post("/sleep").json()["error"]["message"] == "Not now"
    assert server.is_ready()


def test_the_cache_and_the_profiler_get_their_arguments(server, hermes):
    calls = server.core.stub.controls.calls
    assert server.post("/reset_prefix_cache?reset_external=true") == {"success": True}
    assert calls[-1] == ("reset_prefix_cache", False, True)
    assert server.http.post("/reset_encoder_cache").is_success
    assert list(calls)[-2:] == [("pause_generation", "keep", True), ("resume_scheduler",)]
    assert server.http.post("/start_profile").is_success
    assert server.http.post(
        "/start_profile", json={"profile_prefix": "run-1", "max_iterations": 5}
    ).is_success
    assert server.http.post("/stop_profile").is_success
    assert list(calls)[-2:] == [("profile", True, "run-1", None, 5, None), ("profile", False)]
    assert server.http.post("/start_profile", json={"profile_prefix": "../a"}).status_code == 400
    assert server.http.post("/start_profile", headers=PLAIN).status_code == 403
    assert "--profiler-config" in hermes.http.post("/start_profile").text


@pytest.mark.slow
def test_the_stall_probe_waits_for_a_call_and_a_new_engine_is_awake(monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    with SupervisedServer("--engine-stall-timeout", 2) as server, ThreadPoolExecutor() as pool:
        mode, controls = server.core.service.mode, server.core.stub.controls
        silences = mock.Mock(wraps=mode.explains_silence)
        monkeypatch.setattr(mode, "explains_silence", silences)
        controls.may_answer.clear()
        falling_asleep = pool.submit(server.post, "/sleep")
        wait_until(lambda: silences.called)
        controls.may_answer.set()
        assert (falling_asleep.result()["status"], server.restarts) == ("sleeping", 0)

        controls.is_fatal = True
        assert code(server.http.post("/wake_up")) == "engine_unavailable"
        server.wait_ready()
        assert server.http.get("/is_sleeping").json() == {"is_sleeping": False}
