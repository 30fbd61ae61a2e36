"""A failure is an HTTP error for as long as it can be one, and an error event after that."""

import pytest

from tests.support.chat import CHAT
from tests.support.local_server import LocalServer, on_loop
from tests.support.protocols import MESSAGES, RESPONSES
from tests.support.replay import say

BODIES = {
    CHAT: lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 9000},
    RESPONSES: lambda text: {"input": text},
    MESSAGES: lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 9000},
}


@pytest.fixture(scope="module")
def shared():
    with LocalServer() as server:
        yield server


@pytest.fixture
def server(shared):
    """Each test kills its engine."""
    yield shared
    on_loop(shared.core.detach())
    on_loop(shared.core.attach())


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(("stream", "tokens_before"), [(True, 0), (False, 0), (False, 5)])
def test_before_the_status_it_is_a_503(server, path, stream, tokens_before):
    body = BODIES[path](say(" on", repeat=50, crash=tokens_before)) | {"stream": stream}
    response = server.http.post(path, json=body)
    assert (response.status_code, response.headers["retry-after"]) == (503, "5")


@pytest.mark.parametrize("path", BODIES)
def test_later_it_is_an_event_and_nothing_looks_finished(server, path):
    body = BODIES[path](say(" on", repeat=8000)) | {"stream": True}
    with server.http.stream("POST", path, json=body) as response:
        on_loop(server.core.detach())
        text = response.read().decode()
    assert response.status_code == 200
    assert "The server is shutting down" in text
    assert not any(ending in text for ending in ('"finish_reason":"', "response.completed", "message_stop"))


def test_logprobs_that_the_engine_leaves_out_fail_the_reply(shared, monkeypatch):
    send_step = shared.core.stub._send_step
    monkeypatch.setattr(shared.core.stub, "_send_step", lambda outputs, logprobs=None: send_step(outputs))
    body = BODIES[CHAT](say("a b"))
    assert shared.http.post(CHAT, json=body | {"logprobs": True}).status_code == 500
    assert shared.http.post(CHAT, json=body).status_code == 200
