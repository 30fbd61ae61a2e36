"""What reaches the engine of a request's sampling fields."""

from array import array
from functools import partial

import pytest
from vllm.config import LoRAConfig
from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input
from vllm.sampling_params import RepetitionDetectionParams, SamplingParams

from app.engine.engine_request import EngineRequest
from app.engine.sampling_options import Sampling, SamplingOptions
from app.errors import ApiError
from tests.support.replay import saying

# Two values for every field that goes to the engine as it is.
VALUES = {
    "temperature": (0.3, 1.7),
    "top_p": (0.4, 0.8),
    "top_k": (3, 40),
    "min_p": (0.1, 0.2),
    "presence_penalty": (-1.0, 1.5),
    "frequency_penalty": (0.5, 2.0),
    "repetition_penalty": (1.1, 1.3),
    "seed": (5, 6),
    "logit_bias": ({5: 1.0}, {6: -2.0}),
    "allowed_token_ids": ([5], [6, 7]),
    "bad_words": (["gull"], ["tern"]),
    "min_tokens": (1, 2),
    "ignore_eos": (True, False),
}


def received(server, **fields):
    server.chat(saying("a b"), max_tokens=4, **fields)
    return server.core.stub.received[-1]


def test_no_field_is_left_untested():
    tested_apart = {"stop_token_ids", "priority", "logits_processors", "repetition_detection"}
    assert VALUES.keys() | tested_apart == SamplingOptions.model_fields.keys()


@pytest.mark.parametrize("name", VALUES)
def test_a_request_never_gets_the_value_of_an_earlier_one(hermes, name):
    for value in VALUES[name] * 2:
        assert getattr(received(hermes, **{name: value}).sampling_params, name) == value


def test_repetition_detection_comes_as_vllms_own_type(hermes):
    for count in (2, 3):
        request = received(hermes, repetition_detection={"max_pattern_size": 5, "min_count": count})
        assert request.sampling_params.repetition_detection == RepetitionDetectionParams(5, 0, count)


def test_stop_tokens_and_priority(hermes):
    for token, priority in ((5, -3), (6, 8)):
        request = received(hermes, stop_token_ids=[token], priority=priority)
        assert request.sampling_params.all_stop_token_ids & {5, 6} == {token}
        assert request.priority == priority


def test_a_processor_leaves_no_trace_in_the_next_request(hermes):
    chosen = received(hermes, logits_processors=[{"name": "no_repeat_ngram"}]).sampling_params
    after = received(hermes).sampling_params
    assert len(chosen.all_stop_token_ids - after.all_stop_token_ids) == 1
    assert chosen.extra_args.keys() > (after.extra_args or {}).keys()


def test_the_engines_ids_are_made_from_the_replys(hermes):
    reply = hermes.chat(saying("a"), n=2)
    ids = [request.request_id for request in list(hermes.core.stub.received)[-2:]]
    assert ids == [f"{reply['id'].removeprefix('chatcmpl-')}-{index}" for index in (0, 1)]


def allowing(server, *texts, **fields):
    tokens = [server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"][0] for text in texts]
    body = {"messages": saying("a"), "allowed_token_ids": tokens, "max_tokens": 4, "stream": True}
    return server.http.post("/v1/chat/completions", json=body | fields)


@pytest.mark.parametrize(
    ("allowed", "fields", "cause"),
    [
        (["a"], {"bad_words": ["a"]}, "bad_words leave no token to begin with"),
        (["<|im_end|>"], {"min_tokens": 1}, "min_tokens leave no token to begin with"),
        (["a", "<|im_end|>"], {"bad_words": ["a"], "min_tokens": 1}, "min_tokens"),
        (["1", "a", "b"], {"bad_words": ["1a", "1b", "1"]}, None),
        (["a", "<|im_end|>"], {"bad_words": ["a"]}, None),
        (["a", "b"], {"bad_words": ["a"]}, None),
    ],
)
def test_fields_that_leave_no_token_are_refused(hermes, allowed, fields, cause):
    response = allowing(hermes, *allowed, **fields)
    assert response.status_code == (400 if cause else 200)
    assert cause is None or cause in response.json()["error"]["message"]


def is_refused(check, error):
    try:
        check()
    except error:
        return True
    return False


def test_the_checks_of_a_prompt_refuse_what_vllms_own_refuse(hermes):
    inputs = hermes.core.service.serving()[1]._inputs
    model = hermes.core.config.model_config
    size, context = model.get_vocab_size(), model.max_model_len
    prompts = [[5] * length for length in (0, 1, context - 1, context, context + 1)]
    prompts += [[5, token, 5] for token in (-(2**31), -1, 0, size - 1, size, 2**31 - 1)]

    def ours(prompt):
        fields = {"n": 1, "max_tokens": 1, "sampling": Sampling(), "arrival": 0, "request_id": "r"}
        inputs.core_requests(EngineRequest(prompt=array("i", prompt), **fields), ["r-0"])

    def theirs(prompt):
        inputs._processor.process_inputs("r", tokens_input(prompt), SamplingParams(), ("generate",))

    refusals = [is_refused(partial(ours, prompt), ApiError) for prompt in prompts]
    assert refusals == [is_refused(partial(theirs, prompt), VLLMValidationError) for prompt in prompts]
    assert sum(refusals) == 7


def test_a_prompt_is_not_scored_where_an_adapter_may_change_the_logits(hermes, monkeypatch):
    inputs = hermes.core.service.serving()[1]._inputs
    monkeypatch.setattr(inputs, "_lora_config", LoRAConfig(target_modules=["lm_head"]))
    body = {"prompt": "a b", "echo": True, "logprobs": 1, "stream": True, "cache_salt": "new"}
    response = hermes.http.post("/v1/completions", json=body)
    assert response.status_code == 400 and "lm_head LoRA" in response.text
