"""Pooling requests when the engine dies, under the real supervisor and over stub engines."""

import pytest

from tests.support.client import wait_until
from tests.support.pooling import pooling_server, refusal
from tests.support.stub_pooler import StubPooler, vector_for
from tests.support.supervised_server import SupervisedServer

PATH = "/v1/embeddings"
INPUTS = [[1000 + number] for number in range(30)]


@pytest.fixture
def server():
    with pooling_server("embedder", "--max-engine-restarts", 2, server_class=SupervisedServer) as server:
        yield server


def test_a_batch_gets_a_503_until_it_has_a_vector_and_resumes_after_that(server):
    server.kill_after(0)
    response = server.http.post(PATH, json={"input": INPUTS})
    assert (response.status_code, response.json()["error"]["code"]) == (503, "engine_unavailable")
    assert response.headers["retry-after"]
    server.wait_ready()

    resumed = server.metric("prefrontal_resumed_requests_total")
    server.kill_after(3)
    reply = server.post(PATH, input=INPUTS)
    assert [each["embedding"] for each in reply["data"]] == [vector_for(ids, 384).tolist() for ids in INPUTS]
    assert reply["usage"]["prompt_tokens"] == 30
    assert (server.restarts, server.metric("prefrontal_resumed_requests_total")) == (2, resumed + 1)
    assert server.is_idle()


@pytest.mark.parametrize("before", [0, 20], ids=["sent again", "resumed"])
def test_an_input_that_kills_the_engine_is_quarantined(server, before):
    inputs = [*map(str, range(before)), "crash", "after"]

    def attempt():
        response = server.http.post(PATH, json={"input": inputs})
        return response.status_code != 503 and response.json()["error"]["code"]

    assert wait_until(attempt) == "request_quarantined"
    server.wait_ready()
    assert refusal(server, PATH, input=["other", "crash"])["param"] == "input[1]"
    assert len(server.post(PATH, input=["0", "after"])["data"]) == 2
    assert server.restarts == 3 and not server.has_given_up.is_set()
    assert server.is_idle()


def test_a_sender_of_varied_fatal_inputs_is_held_off(server):
    codes = []
    for number in range(5):
        server.wait_ready()
        codes.append(server.http.post(PATH, json={"input": f"{number} crash"}).json()["error"]["code"])
    assert codes == ["engine_unavailable"] * 3 + ["sender_held_off"] * 2
    assert server.restarts == 6 and not server.has_given_up.is_set()
    assert server.is_idle()


def test_a_model_with_another_task_ends_the_server_with_the_reason(monkeypatch):
    monkeypatch.setattr(
        StubPooler, "tasks", property(lambda _: ["token_embed"], lambda *_: None), raising=False
    )
    monkeypatch.setattr(SupervisedServer, "wait_ready", lambda _: None)
    with pooling_server("embedder", server_class=SupervisedServer) as server:
        assert server.has_given_up.wait(60)
        assert "has the task token_embed" in server.supervisor.failure
