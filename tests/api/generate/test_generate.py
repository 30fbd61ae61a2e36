"""`/inference/v1/generate` with a prompt of text. Media are in test_generate_media.py."""

import json

import pytest

from app.api.generate.request import SamplingParams, TokensRequest
from app.generation.task import Caller
from app.keys import ANONYMOUS, Key
from parsers import Start
from tests.support.client import Client
from tests.support.local_server import on_loop
from tests.support.replay import REPORT, read_report, say, saying
from tests.support.tokens import GENERATE, generated, ids_of

THOUGHT = "<think>Easy.</think>"


def prompt_for(server, text="", **script):
    return ids_of(server, say(text, **script))


def chat_prompt(server, text="", **fields):
    return server.post("/v1/chat/completions/render", messages=saying(text), **fields)["token_ids"]


def refusal(server, **body):
    response = server.http.post(GENERATE, json={"token_ids": [1, 2], "sampling_params": {}} | body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def rules_of(params):
    return params.structured_outputs and json.loads(params.structured_outputs.grammar)["grammar"]["rules"]


def test_the_reply_has_every_sampled_id(hermes):
    prompt = prompt_for(hermes, f"{THOUGHT}Four.")
    reply = generated(hermes, prompt, {"output_kind": 2}, request_id="trl-1")
    (choice,) = reply["choices"]
    assert choice["token_ids"] == ids_of(hermes, f"{THOUGHT}Four.<|im_end|>")
    assert (choice["finish_reason"], choice["logprobs"], "text" in choice) == ("stop", None, False)
    assert (reply["request_id"], reply["prompt_token_ids"]) == ("generate-tokens-trl-1", None)
    assert reply["usage"]["total_tokens"] == len(prompt) + len(choice["token_ids"])


def test_without_a_request_id_the_header_names_the_reply(hermes):
    body = {"token_ids": [1], "sampling_params": {}}
    reply = hermes.http.post(GENERATE, json=body, headers={"x-request-id": "42"}).json()
    assert reply["request_id"] == "generate-tokens-42"


@pytest.mark.parametrize("mode", ["tokens", "text"])
@pytest.mark.parametrize("step", [1, 3])
def test_a_stream_joins_to_the_whole_reply(hermes, mode, step):
    prompt = prompt_for(hermes, "<think>A 🦜, then</think> st stop here", step=step)
    sampling = {"logprobs": 2, "n": 2, "stop": " stop"}
    reply = generated(hermes, prompt, sampling, output_mode=mode, return_token_ids=True)
    assert reply["prompt_token_ids"] == prompt
    for choice in reply["choices"]:
        assert choice["token_ids"] == ids_of(hermes, "<think>A 🦜, then</think> st stop")
        assert choice["stop_reason"] == " stop"
        assert choice.get("text") == (None if mode == "tokens" else "<think>A 🦜, then</think> st")


def test_logprobs_name_each_token_in_both_ways(hermes):
    (choice,) = generated(hermes, prompt_for(hermes, "Four"), {"logprobs": 2})["choices"]
    token, entry = choice["token_ids"][0], choice["logprobs"]["content"][0]
    sampled = {"token_id": token, "token": f"token_id:{token}", "logprob": -1 / 64, "rank": 1}
    assert entry == sampled | {"top_logprobs": entry["top_logprobs"]}
    assert entry["top_logprobs"][0] == sampled
    assert [each["rank"] for each in entry["top_logprobs"]] == [1, 2]


def test_the_text_mode_gives_logprobs_their_text(hermes):
    reply = generated(hermes, prompt_for(hermes, "Four"), {"logprobs": 0}, output_mode="text")
    entry = reply["choices"][0]["logprobs"]["content"][0]
    assert (entry["token"], bytes(entry["bytes"]), len(entry["top_logprobs"])) == ("Four", b"Four", 1)


def report(server, prompt, sampling):
    reply = server.post(GENERATE, token_ids=prompt, sampling_params=sampling, output_mode="text")
    return read_report(reply["choices"][0]["text"])


def test_the_models_own_defaults_dont_apply(hermes):
    assert hermes.core.service.serving()[0].checkpoint.sampling_defaults["top_p"] < 1
    prompt = ids_of(hermes, REPORT)
    given = report(hermes, prompt, {})
    assert given["ids"] == prompt
    assert (given["sampling"]["temperature"], given["sampling"]["top_p"]) == (1, 1)
    assert given["sampling"]["max_tokens"] > 16
    assert report(hermes, prompt, {"temperature": 0.5, "seed": 7})["sampling"]["seed"] == 7


def test_what_is_clamped_or_without_effect_is_reported(hermes):
    sampling = {"n": 10**4, "max_tokens": 10**8, "skip_reading_prefix_cache": True}
    response = hermes.http.post(GENERATE, json={"token_ids": [1], "sampling_params": sampling})
    adjusted = dict(each.split("=") for each in response.headers["x-request-adjusted"].split(", "))
    assert adjusted.keys() == {"n", "max_tokens", "sampling_params.skip_reading_prefix_cache"}
    assert len(response.json()["choices"]) == int(adjusted["n"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [-1]}, "token_ids"),
        ({"token_ids": [2**40]}, "token_ids"),
        ({"token_ids": [1.5]}, "token_ids[0]"),
        ({"token_ids": [1] * 70_000}, "token_ids"),
        ({"sampling_params": None}, "sampling_params"),
        ({"sampling_params": {"top_p": 2}}, "sampling_params.top_p"),
        ({"sampling_params": {"max_tokens": 0}}, "sampling_params.max_tokens"),
        ({"sampling_params": {"max_tokens": 1, "min_tokens": 2}}, "sampling_params.min_tokens"),
        ({"sampling_params": {"stop": "a", "detokenize": False}}, "sampling_params.detokenize"),
        ({"sampling_params": {"allowed_token_ids": [10**7]}}, "allowed_token_ids"),
        ({"sampling_params": {"stop_token_ids": [10**7]}}, "stop_token_ids"),
        ({"output_mode": "derender"}, "output_mode"),
        *(({name: "something"}, name) for name in TokensRequest.unsupported),
        *(({"sampling_params": {name: "something"}}, name) for name in SamplingParams.unsupported),
    ],
)
def test_a_bad_field_is_refused_by_name(hermes, fields, param):
    assert refusal(hermes, **fields)["param"] == param


def planned(server, prompt, sampling, key=ANONYMOUS, **fields):
    body = TokensRequest.model_validate({"token_ids": prompt, "sampling_params": sampling, **fields})
    (plan,) = on_loop(server.core.service.plan(body.task(), Caller(key, "req", 0)))
    return plan


def test_a_key_is_needed_and_has_a_cache_of_its_own(keyed):
    body = {"token_ids": [1], "sampling_params": {}}
    assert Client(keyed.url).http.post(GENERATE, json=body).status_code == 401
    keys = [Key(name=name, digest=name.encode(), cache_owner=name.encode()) for name in ("ada", "bob")]
    plans = [planned(keyed, [1], {}, key, cache_salt=salt) for key in keys for salt in (None, "v1")]
    assert len({plan.request.cache_salt for plan in plans}) == 4


def test_a_format_waits_for_reasoning_that_the_prompt_leaves_room_for(hermes, xml):
    def start(server, prompt, **fields):
        request = planned(server, prompt, {"structured_outputs": {"regex": "a"}}, **fields).grammar_request
        return request.start if request.family.reasoning else None

    assert start(hermes, chat_prompt(hermes)) is Start.UNDECIDED
    assert start(hermes, chat_prompt(hermes, enable_thinking=False)) is None
    assert start(hermes, chat_prompt(hermes), reasoning_ended=True) is None
    assert start(xml, chat_prompt(xml) + ids_of(xml, "Let me see")) is Start.OPEN
    assert start(xml, ids_of(xml, "Type </think>. Then <think>\n")) is Start.OPEN


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object"}, "thinking_token_budget": 7},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "array"}}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": True}}},
        {"response_format": {"type": "structural_tag", "format": {"type": "const_string", "value": "[1]"}}},
        {"structured_outputs": {"choice": ["[1]", "b"]}},
        {"stop": "1", "include_stop_str_in_output": True},
    ],
)
def test_a_rendered_request_runs_as_chat_does(hermes, fields):
    body = {"messages": saying("[1]"), "return_token_ids": True, "seed": 3, **fields}
    chat = hermes.chat(**body)
    reply = hermes.post(GENERATE, **hermes.post("/v1/chat/completions/render", **body))
    assert reply["choices"][0]["token_ids"] == chat["choices"][0]["token_ids"]
    chats, ours = (each.sampling_params for each in list(hermes.core.stub.received)[-2:])
    assert rules_of(ours) == rules_of(chats)
    for name in ("extra_args", "temperature", "top_p", "seed", "max_tokens"):
        assert getattr(ours, name) == getattr(chats, name), name


def test_only_a_budget_or_the_operators_cap_limits_reasoning(hermes, keyed):
    prompt = chat_prompt(keyed)
    assert planned(hermes, prompt, {"max_tokens": 100}).request.thinking_limit is None
    assert planned(keyed, prompt, {"thinking_token_budget": -1}).request.thinking_limit.budget == 5000
    limit = planned(keyed, prompt, {"max_tokens": 100, "thinking_token_budget": 9}).request.thinking_limit
    assert (limit.budget, limit.close_by, limit.loop_delay) == (9, None, None)


@pytest.mark.parametrize(("numbers", "is_valid"), [([1, 2], True), ([1, 1], False)])
def test_only_the_answer_is_validated(hermes, numbers, is_valid):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    prompt = chat_prompt(hermes, THOUGHT + json.dumps(numbers))
    (choice,) = generated(hermes, prompt, {"structured_outputs": {"json": schema}})["choices"]
    assert ("schema_error" not in choice) == is_valid
