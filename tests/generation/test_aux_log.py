"""Routed experts, sampling masks and weight versions, from the stub engine to each reply that has them."""

from unittest import mock

import numpy as np
import pytest

from app.errors import ApiError
from tests.api.test_endpoints import go_on, run_and_save
from tests.support.chat import CHAT
from tests.support.local_server import on_loop
from tests.support.protocols import MESSAGES, RESPONSES, message, respond
from tests.support.replay import say, saying
from tests.support.stub_aux import StubAux, experts_of, giving, masks_of, read_experts
from tests.support.stub_engine import StubEngine
from tests.support.supervised_server import SupervisedServer
from tests.support.tokens import GENERATE

COMPLETIONS = "/v1/completions"
COLOURS = "red green blue pink grey white black"
START = "routed_experts_prompt_start"
ASKING = {"return_token_ids": True, "return_weight_versions": True, "return_routed_experts": True}

every_route = pytest.mark.parametrize("path", [CHAT, COMPLETIONS, GENERATE])
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def server(hermes):
    with giving(hermes, layers=3, masks=True):
        yield hermes


def body_for(server, path, script, **fields):
    fields = {"top_k": 4, "max_tokens": 40} | fields
    if path == GENERATE:
        ids = server.core.model.checkpoint.tokenizer.encode(script)
        return {"token_ids": ids, "return_token_ids": True, "sampling_params": fields}
    prompt = {"messages": [{"role": "user", "content": script}]} if path == CHAT else {"prompt": script}
    return prompt | ASKING | fields


def folded(chunks):
    """The choices of a reply or of its chunks, each with the ids of its prompt."""
    choices, prompt = {}, chunks[0].get("prompt_token_ids")
    for part in (part for chunk in chunks for part in chunk["choices"]):
        choice = choices.setdefault(part["index"], {"token_ids": [], "sampling_mask": [], "prompt": prompt})
        assert not choice.get("finish_reason")
        choice["prompt"] = part.get("prompt_token_ids") or choice["prompt"]
        if part.get("sampling_mask") is not None:
            assert len(part["sampling_mask"]) == len(part["token_ids"])
        for key in ("token_ids", "sampling_mask"):
            choice[key] += part.get(key) or []
        for key in ("finish_reason", "routed_experts", "weight_versions"):
            choice[key] = part.get(key)
            assert part["finish_reason"] or not choice[key]
    return [choices[index] for index in sorted(choices)]


def ask(server, path, script, stream=False, **fields):
    body = body_for(server, path, script, **fields)
    return folded(server.events(path, **body) if stream else [server.post(path, **body)])


def assert_in_line(choice, path, start=0):
    tokens, experts = choice["token_ids"], read_experts(choice)
    assert experts.dtype == np.uint16
    assert np.array_equal(experts, experts_of(choice["prompt"] + tokens, start))
    assert choice["sampling_mask"] == (masks_of(tokens) if path == GENERATE else [])
    assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": len(tokens)}]


def refusal(server, path, body):
    received = list(server.core.stub.received)
    response = server.http.post(path, json=body)
    assert response.status_code == 400, response.text
    assert list(map(id, server.core.stub.received)) == list(map(id, received))
    return response.json()["error"]["param"].removeprefix("sampling_params.")


@every_route
@streamed_or_not
@pytest.mark.parametrize(
    ("step", "fields", "length"),
    [
        (1, {}, 8),
        (3, {"n": 3, START: 5}, 8),
        (5, {"stop": "ue p"}, 4),
        (3, {"stop": "ey"}, 5),
        (4, {"max_tokens": 1}, 1),
    ],
)
def test_they_line_up_with_the_ids(server, path, stream, step, fields, length):
    choices = ask(server, path, say(COLOURS, step=step), stream, **fields)
    assert [len(choice["token_ids"]) for choice in choices] == [length] * fields.get("n", 1)
    for choice in choices:
        assert_in_line(choice, path, fields.get(START, 0))


def test_each_prompt_of_a_batch_has_its_own(server):
    prompts = [say("red"), f"A longer one. {say(COLOURS)}"]
    choices = ask(server, COMPLETIONS, prompts, n=2)
    assert [len(choice["token_ids"]) for choice in choices] == [2, 2, 8, 8]
    for choice in choices:
        assert_in_line(choice, COMPLETIONS)


def test_the_edges_of_a_prompt(server):
    (scored,) = ask(server, COMPLETIONS, [7, 8, 9], max_tokens=0)
    assert (scored["token_ids"], scored["weight_versions"]) == ([], [])
    assert np.array_equal(read_experts(scored), experts_of([7, 8, 9, 0]))
    for length in (1, 3):
        (choice,) = ask(server, COMPLETIONS, [7, 8, 9], max_tokens=length, **{START: 3})
        assert read_experts(choice).shape == (length - 1, 3, 2)
        assert_in_line(choice, COMPLETIONS, 3)


@every_route
@pytest.mark.parametrize("start", [-1, 1000])
def test_a_start_outside_the_prompt_is_refused(server, path, start):
    assert refusal(server, path, body_for(server, path, "Hello.", **{START: start})) == START


def test_they_wait_with_their_tokens_and_outlast_a_backlog(server, monkeypatch):
    monkeypatch.setattr("app.engine.client.dispatch._BACKLOG_STEPS", 1)
    fields = {"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}}
    (choice,) = ask(server, GENERATE, say("[1, 2, 3]"), True, **fields)
    assert_in_line(choice, GENERATE)


@every_route
@streamed_or_not
def test_many_experts_are_encoded_in_pieces(hermes, path, stream):
    with giving(hermes, layers=701, masks=True), mock.patch("app.api.replies.large_json.Raw", None):
        for choice in ask(hermes, path, "Tide. " * 40 + say(COLOURS, step=2), stream, n=2):
            assert len(choice["routed_experts"]) > 2**18
            assert_in_line(choice, path)


@every_route
@streamed_or_not
def test_each_version_has_the_tokens_that_it_sampled(server, path, stream, monkeypatch):
    versions, send = iter(["a", "a", "b", "a", "past the stop"]), StubEngine._send

    def send_with_next_version(stub, message):
        if message.outputs:
            message.weight_version = next(versions, "past the stop")
        send(stub, message)

    monkeypatch.setattr(StubEngine, "_send", send_with_next_version)
    (choice,) = ask(server, path, say(f"{COLOURS} {COLOURS}", step=2), stream, stop="black")
    spans = [(span["version"], span["start"], span["end"]) for span in choice["weight_versions"]]
    assert spans == [("a", 0, 4), ("b", 4, 6), ("a", 6, 7)]


def test_as_in_vllm_only_an_unstreamed_reply_has_experts_unasked(server):
    body = {"messages": saying("Hi."), "top_k": 4}
    (choice,) = server.post(CHAT, **body)["choices"]
    assert choice["routed_experts"] and choice["weight_versions"] is None and "sampling_mask" not in choice
    assert server.core.stub.received[-1].sampling_params.routed_experts_prompt_start == 0
    for path, fields in [
        (CHAT, body | {"stream": True}),
        (CHAT, body | {"return_routed_experts": False}),
        (RESPONSES, {"input": saying("Hi."), "top_k": 4}),
        (MESSAGES, body | {"max_tokens": 9}),
    ]:
        response = server.http.post(path, json=fields)
        assert response.status_code == 200 and '"routed_experts":"' not in response.text
        sent = server.core.stub.received[-1]
        assert sent.sampling_params.routed_experts_prompt_start == len(sent.prompt_token_ids)


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_responses_and_messages_give_versions(hermes, path):
    ask, prompt = (respond, "input") if path == RESPONSES else (message, "messages")
    fields = {prompt: saying(COLOURS), "return_token_ids": True}
    assert "weight_versions" not in ask(hermes, **fields)
    reply = ask(hermes, **fields, return_weight_versions=True)
    assert reply["weight_versions"] == [{"version": "default", "start": 0, "end": len(reply["token_ids"])}]


def test_hidden_reasoning_has_no_experts(server):
    body = {"messages": saying("<think>Secret.</think>Hi."), "top_k": 4, "include_reasoning": False}
    assert server.post(CHAT, **body)["choices"][0]["routed_experts"] is None
    response = server.http.post(CHAT, json=body | {"return_routed_experts": True})
    assert response.headers["x-request-adjusted"] == "return_routed_experts=false"
    assert response.json()["choices"][0]["routed_experts"] is None


@every_route
def test_an_engine_without_the_flags_gives_only_versions(hermes, path):
    response = hermes.http.post(path, json=body_for(hermes, path, say("Hi."), **{START: 1}))
    assert f"{START}=null" in response.headers["x-request-adjusted"]
    (choice,) = response.json()["choices"]
    assert (choice["routed_experts"], choice.get("sampling_mask")) == (None, None)
    assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": 3}]


@every_route
@pytest.mark.parametrize(
    ("name", "value"), [("temperature", 0), ("top_k", 0), ("top_k", -1), ("top_k", None)]
)
def test_masks_need_a_temperature_and_top_k(server, path, name, value):
    assert refusal(server, path, body_for(server, path, "Hello.", **{name: value})) == name


def test_only_a_stream_limits_the_width_of_masks(server):
    body = body_for(server, GENERATE, say("Hi."), top_k=10**6)
    assert refusal(server, GENERATE, body | {"stream": True}) == "top_k"
    assert_in_line(folded([server.post(GENERATE, **body)])[0], GENERATE)


def test_what_a_reply_keeps_limits_its_tokens(server):
    def limit(stream=False, **fields):
        body = {"token_ids": [7] * 50, "sampling_params": {"top_k": 3, "max_tokens": 900, **fields}}
        response = server.http.post(GENERATE, json=body | {"stream": stream})
        return response.headers.get("x-request-adjusted") or response.json()["error"]["param"].split(".")[-1]

    # A token's experts take 12 bytes, and its mask 108.
    with mock.patch.dict(vars(server.core.service.settings), max_logprob_bytes=1800):
        assert limit() == "max_tokens=10"
        assert limit(stream=True) == "max_tokens=100"
        assert limit(n=4) == START
        assert limit(top_k=500) == "top_k"
        assert limit(n=4, **{START: 50}) == "max_tokens=3"


@pytest.mark.parametrize("lost", ["routed_experts", "new_sampling_mask"])
def test_a_reply_fails_if_the_engine_leaves_one_out(server, lost, monkeypatch):
    add_to = StubAux.add_to

    def lose_the_third(output, request):
        add_to(output, request)
        if request.num_output_tokens == 3:
            setattr(output, lost, None)

    monkeypatch.setattr(StubAux, "add_to", lose_the_third)
    assert server.http.post(GENERATE, json=body_for(server, GENERATE, say(COLOURS))).status_code == 500


@streamed_or_not
def test_a_run_that_is_taken_up_gives_the_same(server, stream):
    body = body_for(server, GENERATE, say(COLOURS, step=3), n=2, stop="white") | {"stream": stream}
    expected, saved = on_loop(run_and_save(server.core, GENERATE, body))

    def choices(outcome):
        return folded([data for _, data in outcome] if stream else [outcome])

    assert_in_line(choices(expected)[1], GENERATE)
    for each in saved:
        assert choices(on_loop(go_on(server.core, each))) == choices(expected)
    with giving(server), pytest.raises(ApiError) as raised:
        on_loop(go_on(server.core, saved[1]))
    assert raised.value.code == "run_not_resumable"


def test_they_go_on_after_a_restart():
    with SupervisedServer("--max-engine-restarts", 100) as server, giving(server, layers=3, masks=True):
        for stream in (False, True):
            server.kill_after(2, 1)
            (choice,) = ask(server, GENERATE, say(COLOURS, step=2), stream, **{START: 2})
            assert_in_line(choice, GENERATE, 2)
        assert server.restarts == 4
