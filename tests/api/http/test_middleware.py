import httpx
import pytest

from app.errors import StartupError
from tests.support.chat import CHAT
from tests.support.client import wait_until
from tests.support.replay import saying
from tests.support.wire import beside, line_of, without_model

MODULE = "tests.support.middleware"


@pytest.fixture(scope="module")
def server(hermes):
    names = [f"{MODULE}.Shout", f"{MODULE}.gateway"]
    with beside(hermes, "sk-blue", middleware=names, api_key=["sk-blue"]) as server:
        yield server


def test_middleware_sees_every_frame(server):
    messages = saying([" whisper"], repeat=50)
    assert server.chat(messages)["choices"][0]["message"]["content"] == " WHISPER" * 50
    text = server.http.post(CHAT, json={"messages": messages, "stream": True}).text
    assert (text.count("WHISPER"), text.count("whisper"), text[-14:]) == (50, 0, "data: [DONE]\n\n")


def test_the_key_check_sees_the_request_as_middleware_left_it(server):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        assert stranger.get("/v1/models", headers={"x-team": "blue"}).status_code == 200
        assert stranger.get("/playground/alias/v1/models").status_code == 401
    response = server.http.post(f"/playground/alias{CHAT}", json={"messages": saying("a")})
    assert response.headers.get_list("x-request-id") == [response.headers["x-seen-id"]]
    line = line_of(response.headers["x-request-id"])
    assert (line["route"], line["status"], line["key"]) == (CHAT, 200, "key-1")


@pytest.mark.parametrize(("header", "status"), [("x-refuse", 403), ("x-fail", 500)])
def test_what_middleware_answers_or_raises_is_logged(server, header, status):
    response = server.http.post(CHAT, json={}, headers={header: "zebra"})
    line = line_of(response.headers["x-request-id"])
    assert (response.status_code, line["status"], line["route"]) == (status, status, CHAT)
    assert "zebra" not in response.text


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_has_its_generation_aborted(server, stream):
    lines = len(server.request_log)
    with server.open_stream(messages=saying(" on", repeat=30_000), stream=stream):
        wait_until(lambda: server.metric("vllm:num_requests_running"))
    (line,) = wait_until(lambda: [each for each in server.request_log[lines:] if "finish_reasons" in each])
    assert (line["finish_reasons"], line.get("error")) == (["abort"], None)
    wait_until(server.is_idle)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("plain", "module.object"),
        ("no_such_module.Thing", "PYTHONPATH"),
        (f"{MODULE}.missing", "has no attribute"),
        (f"{MODULE}.not_async", "async function"),
        (f"{MODULE}.NeedsArguments", "secret"),
    ],
)
def test_broken_middleware_stops_the_start(name, cause):
    with pytest.raises(StartupError, match=cause), without_model(middleware=[name]):
        pass
