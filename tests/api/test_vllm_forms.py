"""What a program that was written for `vllm serve` expects of a request and of its reply."""

import json
from array import array
from unittest import mock

import pytest
from vllm.entrypoints.openai.chat_completion import protocol as vllm_chat
from vllm.entrypoints.openai.completion import protocol as vllm_completion

from app.api.replies.large_json import LongList, json_pieces
from tests.conftest import local_server
from tests.support.chat import CHAT, COMPLETIONS
from tests.support.client import wait_until
from tests.support.local_server import MAX_NUM_SEQS
from tests.support.replay import say, saying
from tests.support.sidecar import bodies
from tests.support.templates import SMOLLM2

BODIES = bodies("Red green")
VOCABULARY = 49152


@pytest.fixture(scope="module")
def opened():
    """With the smallest vocabulary at hand."""
    flags = ["--root-path", "/llm", "--reasoning-field", "reasoning", "--max-logprob-bytes", 2**21]
    with local_server(*flags, model=SMOLLM2, max_logprobs=-1) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "reply_type", "choice_type"),
    [
        (CHAT, vllm_chat.ChatCompletionResponse, vllm_chat.ChatCompletionResponseChoice),
        (COMPLETIONS, vllm_completion.CompletionResponse, vllm_completion.CompletionResponseChoice),
    ],
)
def test_a_reply_has_each_key_of_vllms(hermes, path, reply_type, choice_type):
    reply = hermes.post(path, **BODIES[path])
    (choice,) = reply["choices"]
    # These two are OpenAI's, and validators of its schema refuse them as nulls.
    assert reply.keys() == reply_type.model_fields.keys() - {"service_tier", "system_fingerprint"}
    assert choice.keys() == choice_type.model_fields.keys()
    about_prompt = reply if path == CHAT else choice
    assert (about_prompt["prompt_logprobs"], about_prompt["prompt_token_ids"], choice["token_ids"]) == (
        None,
    ) * 3


def test_the_sdk_finds_the_null_keys_of_a_stream(opened):
    first, *_, last = chunks = list(
        opened.openai.chat.completions.create(model=SMOLLM2, messages=saying("a b c"), stream=True)
    )
    assert (first.prompt_token_ids, first.prompt_text, last.choices[0].stop_reason) == (None,) * 3
    assert {chunk.choices[0].token_ids for chunk in chunks} == {None}
    for chunk in opened.events(COMPLETIONS, prompt=say("a b c")):
        assert (
            chunk["choices"][0].keys() == vllm_completion.CompletionResponseStreamChoice.model_fields.keys()
        )
    assert opened.chat(saying("a"))["choices"][0]["message"]["reasoning"] is None


def test_the_chunks_that_open_a_stream_count_no_output(hermes):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = hermes.events(CHAT, messages=saying("a b"), n=2, stream_options=options)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts[:2] == [0, 0] and min(counts[2:]) > 0
    assert chunks[0]["usage"]["total_tokens"] == chunks[-1]["usage"]["prompt_tokens"]


def test_a_completions_own_token_comes_before_likelier_ones(hermes):
    def with_likelier_others(*arguments):
        rows = logprobs(*arguments)
        rows.logprob_token_ids[:, 1:] += 7
        rows.logprobs[:, 0] = -9
        return rows

    player = hermes.core.stub._player
    logprobs = player.logprobs
    with mock.patch.object(player, "logprobs", with_likelier_others):
        columns = hermes.post(COMPLETIONS, prompt=say("tide"), logprobs=2)["choices"][0]["logprobs"]
    for token, top in zip(columns["tokens"], columns["top_logprobs"], strict=True):
        own, likeliest, second = top.items()
        assert own == (token, -9) and likeliest[1] > second[1] > -9


def test_minus_one_is_the_whole_vocabulary_within_the_memory(opened):
    body = {"messages": saying(" a", repeat=9), "logprobs": True, "top_logprobs": -1}
    reply = opened.http.post(CHAT, json=body)
    assert reply.headers["x-request-adjusted"] == "max_tokens=3"
    entries = reply.json()["choices"][0]["logprobs"]["content"]
    assert [len(entry["top_logprobs"]) for entry in entries] == [VOCABULARY] * 3

    fields = {"prompt": say("a"), "logprobs": -1, "max_tokens": 1, "return_tokens_as_token_ids": True}
    (top,) = opened.post(COMPLETIONS, **fields)["choices"][0]["logprobs"]["top_logprobs"]
    assert len(top) == VOCABULARY

    (rendered,) = opened.post(f"{COMPLETIONS}/render", prompt="a", prompt_logprobs=-1, logprobs=2, echo=True)
    assert rendered["sampling_params"]["prompt_logprobs"] == VOCABULARY
    too_long = opened.http.post(COMPLETIONS, json={"prompt": [5] * 171, "prompt_logprobs": -1})
    assert "the limit is 8388608" in too_long.json()["error"]["message"]


def test_wide_members_of_a_list_are_encoded_one_at_a_time():
    pieces = list(json_pieces(LongList([[1] * 999, [2] * 999], width=VOCABULARY)))
    assert json.loads(b"".join(pieces)) == [[1] * 999, [2] * 999]
    assert max(map(len, pieces)) < 999


@pytest.mark.parametrize(
    ("path", "field"),
    [
        (CHAT, "top_logprobs"),
        (CHAT, "prompt_logprobs"),
        (COMPLETIONS, "logprobs"),
        (COMPLETIONS, "prompt_logprobs"),
        ("/v1/responses", "top_logprobs"),
    ],
)
def test_minus_one_needs_max_logprobs(hermes, path, field):
    def error(count):
        body = BODIES[path] | ({"logprobs": True} if path == CHAT else {}) | {field: count}
        return hermes.http.post(path, json=body).json()["error"]

    assert error(-1)["param"] == error(-2)["param"] == field
    assert "all 128256 tokens of the vocabulary, and --max-logprobs allows 20" in error(-1)["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_the_load_comes_in_a_header_when_it_is_asked_for(hermes, path, stream):
    def header(**headers):
        reply = hermes.http.post(path, json=BODIES[path] | {"stream": stream}, headers=headers)
        return reply.headers.get("endpoint-load-metrics")

    asking = "endpoint-load-metrics-format"
    assert header() is header(**{asking: "BIN"}) is None
    text = "TEXT named_metrics.kv_cache_usage_perc=0.0, named_metrics.num_requests_waiting=0.0"
    assert header(**{asking: "text"}) == text


def test_the_header_counts_those_that_wait(hermes):
    long = saying(" a", repeat=20_000)
    with hermes.open_stream(messages=long, n=MAX_NUM_SEQS), hermes.open_stream(messages=long, n=2):
        wait_until(lambda: hermes.metric("vllm:num_requests_waiting") == 2)
        asking, body = {"endpoint-load-metrics-format": "JSON"}, {"messages": saying("a"), "stream": True}
        with hermes.http.stream("POST", CHAT, json=body, headers=asking) as reply:
            form, _, report = reply.headers["endpoint-load-metrics"].partition(" ")
    assert (form, json.loads(report)["named_metrics"]["num_requests_waiting"]) == ("JSON", 3)
    wait_until(hermes.is_idle)


def test_only_the_api_answers_with_the_root_path_left_on(opened):
    for prefix in ("", "/llm"):
        assert opened.post(prefix + CHAT, messages=saying("a"))["choices"][0]["message"]["content"] == "a"
        assert opened.http.get(f"{prefix}/v1/models").status_code == 200
    assert opened.http.get("/llm/metrics").status_code == 404
    assert opened.http.post("/llm/v1/load_lora_adapter").json()["error"]["code"] == "unknown_route"


@pytest.mark.parametrize(
    ("keep", "side", "kept", "echoed"),
    [
        (3, None, [0, 3, 4], " c d"),
        (1, None, [0], ""),
        (3, "left", [2, 3, 4], " b c d"),
        (3, "right", [0, 1, 2], "a b"),
    ],
)
def test_a_cut_text_keeps_the_bos_and_does_not_echo_it(opened, keep, side, kept, echoed):
    """No tokenizer at hand adds one, so this one is made to."""
    tokenizer, bos = opened.core.model.prompts._tokenizer, 1
    encode = tokenizer.encode_raw

    def with_bos(text, *, add_special_tokens, **options):
        return array("i", [bos] * add_special_tokens) + encode(text, add_special_tokens=False, **options)

    tokens = [bos, *opened.post("/tokenize", prompt="a b c d")["tokens"]]
    fields = {"truncate_prompt_tokens": keep, "truncation_side": side, "return_token_ids": True}
    with mock.patch.object(tokenizer, "encode_raw", with_bos):
        (choice,) = opened.post(COMPLETIONS, prompt="a b c d", echo=True, max_tokens=0, **fields)["choices"]
    assert (choice["prompt_token_ids"], choice["text"]) == ([tokens[at] for at in kept], echoed)


def test_a_chat_message_may_have_a_custom_role(opened):
    tokens = opened.post("/tokenize", messages=[{"role": "narrator", "content": "Fog."}])["tokens"]
    assert "<|im_start|>narrator\nFog.<|im_end|>" in opened.post("/detokenize", tokens=tokens)["prompt"]
