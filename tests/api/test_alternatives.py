"""Alternatives in logprobs that are not the few likeliest: those that a request lists, and all there are."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from app.api.replies import large_json
from tests.conftest import local_server
from tests.support.chat import CHAT, COMPLETIONS, streamed, whole
from tests.support.protocols import MESSAGES, RESPONSES
from tests.support.replay import say, saying
from tests.support.sidecar import bodies
from tests.support.templates import SMOLLM2
from tests.support.tokens import GENERATE, generated, ids_of

AS_IDS = {"return_tokens_as_token_ids": True}
VOCABULARY = 49152
# Just wide, and so quick.
WIDE = 1100
# For each route that takes the field: a body, given its sampling fields.
LISTING = {
    CHAT: lambda **fields: {"messages": saying("a"), "logprobs": True} | fields,
    COMPLETIONS: lambda **fields: {"prompt": "a", "logprobs": 0} | fields,
    GENERATE: lambda **fields: {"token_ids": [5], "sampling_params": fields},
}


def named(ids):
    return [f"token_id:{each}" for each in ids]


def scores(top):
    return [(each["token"], each["logprob"]) for each in top]


@pytest.mark.parametrize("ask", [whole, streamed])
def test_listed_tokens_follow_the_sampled_one_and_each_comes_once(hermes, ask):
    messages = saying(ids=[70, 80], scores={9: -3, 80: -2 / 64, 5: -7}, step=2)
    fields = {"logprobs": True, "top_logprobs": 1, "logprob_token_ids": [9, 80, 5, 9], "max_tokens": 2}
    first, second = ask(hermes, messages, **fields, **AS_IDS)["logprobs"]["content"]
    assert scores(first["top_logprobs"]) == [
        *zip(named([70, 9, 80, 5]), [-1 / 64, -3, -2 / 64, -7], strict=True)
    ]
    assert scores(second["top_logprobs"]) == [*zip(named([80, 9, 5]), [-2 / 64, -3, -7], strict=True)]


def test_a_completion_has_more_of_them_than_max_logprobs(hermes):
    listed = list(range(1000, 1256))
    reply = hermes.post(COMPLETIONS, prompt=say(ids=[70]), logprobs=1, logprob_token_ids=listed, **AS_IDS)
    assert list(reply["choices"][0]["logprobs"]["top_logprobs"][0]) == named([70, *listed])
    params = hermes.core.stub.received[-1].sampling_params
    assert (params.logprobs, params.logprob_token_ids) == (None, listed)


def test_token_routes_give_them_no_rank(hermes):
    prompt = ids_of(hermes, say(ids=[70], scores={9: -3, 5: -7}))
    (choice,) = generated(hermes, prompt, {"logprob_token_ids": [9, 5], "max_tokens": 1})["choices"]
    top = choice["logprobs"]["content"][0]["top_logprobs"]
    assert [(each["token_id"], each["logprob"], each["rank"]) for each in top] == [
        (70, -1 / 64, 1),
        (9, -3, None),
        (5, -7, None),
    ]


def test_requests_that_share_a_step_keep_their_own_alternatives(hermes):
    def ask(fields):
        reply = hermes.chat(saying(" a", repeat=60), logprobs=True, **fields, **AS_IDS)
        return reply["choices"][0]["logprobs"]

    asked = [
        {"top_logprobs": 3},
        {"logprob_token_ids": [7]},
        {"logprob_token_ids": list(range(400, 500))},
        {},
    ]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(ask, asked)) == list(map(ask, asked))


@pytest.mark.parametrize("path", LISTING)
@pytest.mark.parametrize(
    ("listed", "complaint"),
    [
        ([5, 128256, -1, 2**40], f"has 128256, -1, {2**40}, outside the vocabulary"),
        (list(range(257)), "at most 256"),
        ([5, "6"], "logprob_token_ids[1]"),
        ([True], "logprob_token_ids[0]"),
    ],
)
def test_bad_ids_are_named_and_never_reach_the_engine(hermes, path, listed, complaint):
    hermes.core.stub.received.clear()
    response = hermes.http.post(path, json=LISTING[path](logprob_token_ids=listed))
    error = response.json()["error"]
    assert response.status_code == 400 and "logprob_token_ids" in error["param"]
    assert complaint in error["message"]
    assert not hermes.core.stub.received


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, LISTING[CHAT](logprob_token_ids=[5], logprobs=False)),
        (COMPLETIONS, LISTING[COMPLETIONS](logprob_token_ids=[5], logprobs=None)),
        (COMPLETIONS, LISTING[COMPLETIONS](logprob_token_ids=[5], echo=True, max_tokens=0)),
        (GENERATE, LISTING[GENERATE](logprob_token_ids=[5], logprobs=2)),
        *((path, bodies("a")[path] | {"logprob_token_ids": [5]}) for path in (RESPONSES, MESSAGES)),
    ],
)
def test_they_are_refused_where_the_reply_would_lack_them(hermes, path, body):
    response = hermes.http.post(path, json=body)
    assert response.status_code == 400 and "logprob_token_ids" in response.text


def test_a_sampler_that_ignores_the_list_fails_the_request(hermes):
    with mock.patch("tests.replay.replay_script._list_tokens"):
        assert hermes.http.post(CHAT, json=LISTING[CHAT](logprob_token_ids=[5])).status_code == 500


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "responses.db"
    with local_server(
        "--max-logprob-bytes", 2**21, "--store", store, model=SMOLLM2, max_logprobs=-1
    ) as server:
        yield server


@pytest.fixture
def encoded_sizes(monkeypatch):
    """The length of each piece of JSON that is made in one call."""
    sizes, encode = [], large_json.encode

    def note(value):
        sizes.append(len(text := encode(value)))
        return text

    for module in (
        "replies.large_json",
        "replies.encoders",
        "responses.output_items",
        "http.reply_responses",
    ):
        monkeypatch.setattr(f"app.api.{module}.encode", note)
    return sizes


def wide_body(server, path, width):
    script = say(" a b")
    return {
        CHAT: {"messages": saying(" a b"), "logprobs": True, "top_logprobs": width},
        COMPLETIONS: {"prompt": script, "logprobs": width},
        RESPONSES: {"input": script, "top_logprobs": width},
        GENERATE: {"token_ids": ids_of(server, script), "sampling_params": {"logprobs": width}},
    }[path]


def without_names(text):
    """The JSON of a reply or of its events, without what differs from one request to the next."""
    lines = [line.removeprefix("data: ") for line in text.splitlines() if "{" in line]
    varying = ("id", "item_id", "request_id", "created", "created_at", "completed_at")
    return [
        json.loads(line, object_hook=lambda o: {k: o[k] for k in o if k not in varying}) for line in lines
    ]


@pytest.mark.usefixtures("unmerged_steps")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, GENERATE])
def test_wide_logprobs_are_written_as_narrow_ones_would_be(opened, monkeypatch, path, stream):
    body = wide_body(opened, path, WIDE) | {"stream": stream}
    wide = opened.http.post(path, json=body)
    for module in ("logprobs.entries", "logprobs.token_text", "app.engine.sampling_options"):
        monkeypatch.setattr(f"{module}.MAX_NARROW", 2 * WIDE)
    for module in ("replies.large_json", "completions.encoder"):
        monkeypatch.setattr(f"app.api.{module}.MAX_NARROW", 2 * WIDE)
    assert wide.status_code == 200 and len(wide.text) > 20 * WIDE
    assert without_names(wide.text) == without_names(opened.http.post(path, json=body).text)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, GENERATE])
def test_the_whole_vocabulary_is_never_encoded_at_once(opened, encoded_sizes, path, stream):
    with mock.patch.dict(vars(opened.core.service.settings), max_logprob_bytes=2**24):
        response = opened.http.post(path, json=wide_body(opened, path, -1) | {"stream": stream})
    assert response.status_code == 200 and len(response.content) > 15 * VOCABULARY
    assert max(encoded_sizes) < 2**17


def test_a_stored_response_has_its_wide_logprobs(opened):
    response = opened.post(RESPONSES, **wide_body(opened, RESPONSES, WIDE))
    assert opened.http.get(f"{RESPONSES}/{response['id']}").json()["output"] == response["output"]


def test_one_step_of_wide_choices_has_a_limit_too(opened):
    response = opened.http.post(COMPLETIONS, json={"prompt": ["a"] * 86, "logprobs": -1})
    assert response.status_code == 400 and "85 choices in all, and this has 86" in response.text


def test_a_wide_stream_is_clamped_and_flows_while_the_model_writes(opened):
    body = {"messages": saying(" a", repeat=999), "logprobs": True, "top_logprobs": WIDE, "stream": True}
    stub, step = opened.core.stub, opened.core.stub._generate

    def pause_after(*arguments):
        step(*arguments)
        stub.controls.is_paused = True

    try:
        with (
            mock.patch.object(stub, "_generate", pause_after),
            opened.http.stream("POST", CHAT, json=body) as reply,
        ):
            assert reply.headers["x-request-adjusted"] == f"max_tokens={2**21 // (12 * (WIDE + 3))}"
            assert next(line for line in reply.iter_lines() if "top_logprobs" in line)
    finally:
        stub.controls.is_paused = False


@pytest.mark.parametrize(
    ("path", "body", "param", "complaint"),
    [
        (
            COMPLETIONS,
            {"prompt": ["a"] * 4, "logprobs": -1},
            "logprobs",
            "holds 3 tokens, and this needs at least 4",
        ),
        (CHAT, LISTING[CHAT](top_logprobs=-1, n=4, stream=True), "top_logprobs", "--max-logprob-bytes"),
        (COMPLETIONS, {"prompt": "a", "prompt_logprobs": -1, "stream": True}, "prompt_logprobs", "a stream"),
    ],
)
def test_what_is_past_the_bound_is_refused(opened, path, body, param, complaint):
    opened.core.stub.received.clear()
    error = opened.http.post(path, json=body).json()["error"]
    assert error["param"] == param and complaint in error["message"]
    assert not opened.core.stub.received
