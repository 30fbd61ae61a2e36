"""What a pooling model's server shares with any other: routes, keys, limits, metrics and the log."""

import time
from unittest import mock

import jsonschema
import pytest

from app.engine.controls import Activity
from app.pooling.pooling_prompts import PoolingPrompts
from app.runtime.front_end import announce
from app.work import checkpoint
from tests.support.client import KEYS, wait_until
from tests.support.pooling import pooling_server, prompts, refusal

PATH = "/v1/embeddings"
HELLO = [{"role": "user", "content": "Hello"}]
GENERATING = {
    "/v1/chat/completions": {"messages": HELLO, "stream": True},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/completions/render": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 5},
    "/v1/messages/count_tokens": {"messages": HELLO},
}
POOLING = {
    PATH: {"input": "a"},
    "/classify": {"input": "a"},
    "/score": {"queries": "a", "documents": "b"},
    "/v2/rerank": {"query": "a", "documents": "b"},
}


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    key_file = tmp_path_factory.mktemp("keys") / "keys.txt"
    key_file.write_text(f"{KEYS['ada']} name=ada\n{KEYS['capped']} name=capped max_sequences=2\n")
    flags = [
        *("--api-key-file", key_file, "--max-body-bytes", 2**16),
        *("--max-num-queued-reqs", 3, "--max-num-queued-tokens", 50),
    ]
    with pooling_server("embedder", *flags, key=KEYS["ada"]) as server:
        yield server


def test_a_route_that_the_model_lacks_names_those_that_it_has(embedder, reranker, hermes):
    for path, body in GENERATING.items():
        assert "It serves /v1/embeddings, /rerank, /score." in refusal(embedder, path, **body)["message"]
    for path, body in POOLING.items():
        error = refusal(hermes, path, **body)
        assert error["code"] == "unsupported_route" and "It serves /v1/chat/completions" in error["message"]
    assert "can't classify" in refusal(embedder, "/classify", input="a")["message"]
    assert "It serves /rerank, /score, /classify." in refusal(reranker, PATH, input="a")["message"]
    assert refusal(embedder, PATH, status=404, input="a", model="other")["code"] == "model_not_found"


def test_the_model_card_has_the_task(embedder, reranker, hermes):
    cards = [server.http.get("/v1/models").json()["data"][0] for server in (embedder, reranker, hermes)]
    assert [card["tasks"] for card in cards] == [["embed"], ["classify"], ["generate"]]
    assert cards[0]["max_model_len"] == 256


def test_tokenize_gives_what_is_embedded(embedder):
    tokens = embedder.post("/tokenize", prompt="Pandas eat bamboo.")["tokens"]
    by_text, by_ids = (embedder.post(PATH, input=given)["data"] for given in ("Pandas eat bamboo.", tokens))
    assert by_text == by_ids
    assert embedder.post("/detokenize", tokens=tokens)["prompt"] == "[CLS] pandas eat bamboo. [SEP]"


@pytest.mark.parametrize("name", ["embedder", "reranker"])
def test_the_banner_has_a_request_that_works(request, name):
    server = request.getfixturevalue(name)
    with mock.patch("app.runtime.front_end.logger") as logger:
        announce(server.core.service, "")
    logger.warning.assert_not_called()
    command = logger.info.call_args.args[0].partition("curl ")[2]
    assert server.http.post(command.split()[0], content=command.split("'")[-2]).status_code == 200


def test_a_request_is_counted_and_logged(limited):
    counts = {
        ("vllm:prompt_tokens_total",): 7,
        ("vllm:request_success_total", ("finished_reason", "stop")): 2,
        ("vllm:e2e_request_latency_seconds_count",): 2,
        ("vllm:generation_tokens_total",): 0,
        ("prefrontal_usage_tokens_total", ("key", "ada"), ("kind", "prompt")): 7,
        ("prefrontal_http_requests_total", ("route", PATH), ("status", "200")): 1,
    }

    def read():
        return {(name, *labels): limited.metric(name, **dict(labels)) for name, *labels in counts}

    before = read()
    response = limited.http.post(PATH, json={"input": ["a", "b c"]}, headers={"x-request-id": "counted"})
    assert response.json()["id"] == "embd-counted"
    (line,) = wait_until(lambda: [line for line in limited.request_log if line["request_id"] == "counted"])
    assert {"route": PATH, "key": "ada", "prompt_tokens": 7, "vectors": 2}.items() <= line.items()
    assert {key: value - before[key] for key, value in read().items()} == counts


def test_keys_and_the_limit_on_bodies_hold(limited):
    for path, body in POOLING.items():
        assert limited.http.post(path, json=body, headers={"authorization": ""}).status_code == 401
    assert refusal(limited, PATH, status=413, input="a" * 2**16)["code"] == "request_too_large"


@pytest.mark.parametrize("key", ["ada", "capped"])
def test_a_batch_beyond_the_limits_runs_a_few_at_a_time(limited, key):
    inputs = [[1000 + number] * 3 for number in range(40)]
    response = limited.http.post(
        PATH, json={"input": inputs}, headers={"authorization": f"Bearer {KEYS[key]}"}
    )
    assert len(response.json()["data"]) == 40
    assert limited.is_idle()


def test_a_batch_holds_its_window_until_its_client_leaves(limited, tokenizer):
    aborts = limited.metric("vllm:request_success_total", finished_reason="abort")
    with limited.open_stream(PATH, key=KEYS["capped"], input=["a", *["wait"] * 30]):
        wait_until(lambda: prompts(limited, 2) == [tokenizer.encode("wait")] * 2)
        assert limited.metric("prefrontal_open_sequences") == 2
        capped = limited.http.post(
            PATH, json={"input": "a"}, headers={"x-api-key": KEYS["capped"], "authorization": ""}
        )
        assert capped.status_code == 429
        assert refusal(limited, PATH, status=503, input=["a", "b"])["code"] == "too_many_sequences"
        assert refusal(limited, PATH, status=503, input="a")["code"] == "too_many_prompt_tokens"
    wait_until(lambda: limited.is_idle() and not limited.core.stub._sequences)
    assert limited.metric("vllm:request_success_total", finished_reason="abort") == aborts + 2
    limited.post(PATH, input="a " * 100)


def test_a_paused_engine_takes_no_batch(embedder):
    embedder.core.service.mode.set(Activity.PAUSED)
    try:
        assert refusal(embedder, PATH, status=503, input="a")["code"] == "engine_paused"
    finally:
        embedder.core.service.mode.set(Activity.RUNNING)


def test_tokenizing_holds_up_no_other_request_and_ends_with_its_client(embedder, monkeypatch):
    single, seen = PoolingPrompts.single, []

    def slow_single(self, given):
        if given.content == "slow":
            seen.append(given)
            for _ in range(6000):  # A minute's work, which looks up as the real tokenizer does.
                checkpoint()
                time.sleep(0.01)
        return single(self, given)

    monkeypatch.setattr(PoolingPrompts, "single", slow_single)
    lines = len(embedder.request_log)
    with embedder.open_stream(PATH, input=["slow"] * 9):
        wait_until(lambda: seen)
        embedder.post(PATH, input="a")
    wait_until(embedder.is_idle)
    wait_until(lambda: any(line["status"] == 499 for line in embedder.request_log[lines:]))
    assert len(seen) == 1


def test_invocations_goes_by_the_body_and_the_model(embedder, reranker):
    assert embedder.post("/invocations", input="a")["data"][0]["object"] == "embedding"
    assert len(reranker.post("/invocations", query="a", documents=["b", "c"])["results"]) == 2
    assert reranker.post("/invocations", text_1="a", text_2="b")["data"][0]["object"] == "score"


def test_a_key_sets_the_priority_and_the_log_names_the_sequences(tmp_path):
    (tmp_path / "keys").write_text("sk-1 priority=5\n")
    flags = ("--api-key-file", tmp_path / "keys", "--enable-log-requests")
    with (
        pooling_server("embedder", *flags, key="sk-1") as server,
        mock.patch("app.api.replies.content_log.log_request") as log,
    ):
        body = {"input": "The tide", "priority": -3}
        reply = server.http.post("/v1/embeddings", json=body, headers={"x-request-id": "pooled"})
        (run,) = server.core.stub.received
        assert (run.priority, reply.headers["x-request-adjusted"]) == (5, "priority=5")
        (line,) = wait_until(lambda: [each for each in server.request_log if each["request_id"] == "pooled"])
        assert (line["model"], line["engine_ids"]) == (server.model, [run.request_id])
        assert log.call_args.args[0]["prompts"] == ["The tide"]


def test_openapi_describes_each_request_and_its_reply(embedder, reranker):
    spec = embedder.http.get("/openapi.json").json()
    for path, body in POOLING.items():
        operation = spec["paths"][path]["post"]
        reply = (embedder if path == PATH else reranker).post(path, **body)
        for described, value in ((operation["requestBody"], body), (operation["responses"]["200"], reply)):
            schema = described["content"]["application/json"]["schema"]
            jsonschema.validate(value, schema | {"components": spec["components"]})


def test_no_process_is_started_for_grammars():
    with mock.patch("app.sandbox.Sandbox._start") as start, pooling_server("embedder") as server:
        server.post("/v1/embeddings", input="a")
    start.assert_not_called()
