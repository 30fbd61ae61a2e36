"""Replies that are broken in the middle by SIGKILL, against unbroken ones."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chat import streamed
from tests.support.client import wait_until

pytestmark = pytest.mark.slow

STORY = [{"role": "user", "content": "Describe a harbour town."}]
SAMPLED = {"temperature": 1, "seed": 11, "frequency_penalty": 0.8, "presence_penalty": 0.5, "max_tokens": 40}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "sights": {"type": "array", "items": {"type": "string", "maxLength": 20}, "minItems": 8},
    },
    "required": ["name", "sights"],
}


def with_schema(server):
    form = {"type": "json_schema", "json_schema": {"name": "town", "schema": SCHEMA}}
    reply = streamed(server, STORY, response_format=form, repetition_penalty=1.2, logprobs=True, **SAMPLED)
    logprobs = [entry["logprob"] for entry in reply["logprobs"]["content"]]
    return (reply["content"], reply["tokens"], reply["finish_reason"]), logprobs


def echoed(server):
    varied = [{"name": "no_repeat_ngram", "args": {"size": 2}}]
    fields = {"n": 2, "echo": True, "logprobs": 1, "min_tokens": 40, "logits_processors": varied}
    reply = server.post("/v1/completions", prompt="The tide, the tide, the", **fields, **SAMPLED)
    logprobs = [value for choice in reply["choices"] for value in choice["logprobs"]["token_logprobs"][1:]]
    return ([choice["text"] for choice in reply["choices"]], reply["usage"]), logprobs


def with_drawn_seed(server):
    reply = streamed(
        server, STORY, logits_processors=[{"name": "show_seed"}], max_tokens=40, return_token_ids=True
    )
    return (len(reply["token_ids"]), len(set(reply["token_ids"]))), []


def test_broken_replies_equal_unbroken_ones(smollm2):
    requests = (with_schema, echoed, with_drawn_seed)
    with ThreadPoolExecutor() as pool:
        unbroken = list(pool.map(lambda request: request(smollm2), requests))
        begun = smollm2.metric("vllm:time_to_first_token_seconds_count") + 4
        broken = pool.map(lambda request: request(smollm2), requests)
        wait_until(lambda: smollm2.metric("vllm:time_to_first_token_seconds_count") == begun)
        goal = smollm2.metric("vllm:generation_tokens_total") + 4 * 8
        wait_until(lambda: smollm2.metric("vllm:generation_tokens_total") >= goal)
        smollm2.engines()[0].kill()
        for (reply, logprobs), (expected, expected_logprobs) in zip(broken, unbroken, strict=True):
            assert reply == expected
            assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
    assert smollm2.metric("prefrontal_resumed_requests_total") == len(requests)
