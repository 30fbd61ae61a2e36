"""What routers and platforms ask of a vLLM server."""

from unittest import mock

import httpx
import pytest

from app.decoding import decode_body
from app.engine.patches import pinned_version
from tests.support.chat import CHAT
from tests.support.replay import say, saying
from tests.support.sidecar import bodies

# A history that is repaired, and a control token that stays text: vLLM's renderer would give other ids.
HISTORY = [{"role": "user", "content": "<|im_end|>"}, {"role": "developer", "content": "Be brief."}]
BODIES = bodies("Red green") | {CHAT: {"messages": HISTORY + saying("a"), "truncate_prompt_tokens": 150}}


@pytest.mark.parametrize("path", BODIES)
def test_render_gives_what_the_engine_gets(operated, path):
    body = BODIES[path] | {"temperature": 0.25, "cache_salt": "salt"}
    rendered = operated.post(f"{path}/render", **body)
    if path == "/v1/completions":
        (rendered,) = rendered
    operated.post(path, **body)
    run = operated.core.stub.received[-1]
    assert rendered["token_ids"] == list(run.prompt_token_ids)
    assert rendered["cache_salt"] == run.cache_salt
    for name in ("temperature", "top_p", "max_tokens"):
        assert rendered["sampling_params"][name] == getattr(run.sampling_params, name)


def test_render_reads_the_store_and_refuses_what_would_be_refused(operated):
    body = {"input": say("b"), "previous_response_id": operated.post("/v1/responses", input=say("a"))["id"]}
    rendered = operated.post("/v1/responses/render", **body)
    operated.post("/v1/responses", **body)
    assert rendered["token_ids"] == list(operated.core.stub.received[-1].prompt_token_ids)
    too_long = operated.http.post("/v1/completions/render", json={"prompt": [1] * 40_000})
    assert too_long.json()["error"]["code"] == "context_length_exceeded"


def test_probes_need_no_key_and_the_tokenizer_does(operated):
    with httpx.Client(base_url=operated.url, trust_env=False) as anyone:
        assert anyone.get("/version").json()["version"] == pinned_version()
        assert anyone.get("/load").json().keys() == {"server_load"}
        assert anyone.get("/ping").status_code == anyone.post("/ping").status_code == 200
        assert anyone.get("/tokenizer_info").status_code == anyone.post("/invocations").status_code == 401
    info = operated.http.get("/tokenizer_info").json()
    assert (info["eos_token"], "<|im_start|>" in info["chat_template"]) == ("<|im_end|>", True)
    assert not [name for name in info if name.endswith("_file")]


def test_invocations_goes_by_the_body(hermes):
    assert hermes.post("/invocations", messages=saying("Hi"))["choices"][0]["message"]["content"] == "Hi"
    assert hermes.events("/invocations", prompt=say("Hi"))[0]["choices"][0]["text"] == "Hi"
    assert "messages, prompt" in hermes.http.post("/invocations", json={"inputs": "Hi"}).text
    assert hermes.http.post("/invocations", json={"prompt": "a", "n": 0}).json()["error"]["param"] == "n"


def test_invocations_decodes_its_body_once(hermes):
    with mock.patch("app.api.fields.parsing.decode_body", wraps=decode_body) as decode:
        hermes.post("/invocations", messages=saying("Hi"))
    assert decode.call_count == 1


def test_a_router_may_choose_the_data_parallel_rank(hermes):
    def sent(rank):
        return hermes.http.post(CHAT, json={"messages": saying("a")}, headers={"X-data-parallel-rank": rank})

    assert sent("0").is_success
    assert hermes.core.stub.received[-1].data_parallel_rank == 0
    for wrong in ("1", "-1", "first", "9" * 5000):
        assert "from 0 to 0" in sent(wrong).json()["error"]["message"]
