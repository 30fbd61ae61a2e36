import json

import openai
import pytest

from tests.support.chat import CHAT, PUT, spelled, streamed, whole
from tests.support.client import wait_until
from tests.support.replay import saying

THOUGHT = "<think>\nTwo pairs.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "put", "arguments": {"path": "a", "n": 2}}\n</tool_call>'


def test_the_sdk_rebuilds_a_stream_whose_last_choice_steps_first(hermes, monkeypatch):
    stub = hermes.core.stub
    send_step, held = stub._send_step, []

    def send_backwards(outputs, logprobs=None):
        held.extend(outputs)
        if sum(output.finish_reason is not None for output in held) == 3:
            for output in sorted(held, key=lambda output: output.request_id, reverse=True):
                send_step([output])
            held.clear()

    monkeypatch.setattr(stub, "_send_step", send_backwards)
    with hermes.openai.chat.completions.stream(model=hermes.model, messages=saying("a b"), n=3) as stream:
        choices = stream.get_final_completion().choices
    assert [(choice.index, choice.message.content) for choice in choices] == [(at, "a b") for at in range(3)]


def test_the_sdk_rebuilds_a_stream(hermes):
    messages = saying(f"{THOUGHT}Saving.{CALL}")
    with hermes.openai.chat.completions.stream(model=hermes.model, messages=messages, tools=[PUT]) as stream:
        choice = stream.get_final_completion().choices[0]
    assert (choice.message.reasoning_content, choice.message.content) == ("Two pairs.", "Saving.")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"path": "a", "n": 2}
    assert choice.finish_reason == "tool_calls"


def test_chunks_have_one_id_and_no_empty_keys(hermes):
    chunks = hermes.events(CHAT, messages=saying(f"{THOUGHT}Four of them."), n=2)
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert all("usage" not in chunk for chunk in chunks)
    for index in (0, 1):
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == index]
        assert parts[0]["delta"] == {"role": "assistant", "content": ""}
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["stop"]
        assert all(len(part["delta"]) == 1 and all(part["delta"].values()) for part in parts[1:-1])


def test_usage_adds_up_over_choices_and_counts_the_prompt_once(hermes):
    one, three = (hermes.chat(saying("<think>red green</think>Done"), n=n)["usage"] for n in (1, 3))
    assert (one["completion_tokens"], one["completion_tokens_details"]["reasoning_tokens"]) == (6, 2)
    assert (three["prompt_tokens"], three["completion_tokens"]) == (one["prompt_tokens"], 18)
    assert three["total_tokens"] == one["prompt_tokens"] + 18


@pytest.mark.usefixtures("unmerged_steps")
def test_continuous_usage(hermes):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = hermes.events(CHAT, messages=saying("red green blue"), stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 2, 3, 4, 4]


@pytest.mark.parametrize("stream", [False, True])
def test_clamps_are_reported_and_counted(hermes, stream):
    before = hermes.metric("prefrontal_adjustments_total", field="n")
    body = {"messages": saying("Ash."), "n": 10**30, "max_tokens": 2**70, "temperature": 0, "stream": stream}
    response = hermes.http.post(CHAT, json=body)
    prompt_tokens = hermes.post("/tokenize", messages=body["messages"])["count"]
    assert response.headers["x-request-adjusted"] == f"n=4, max_tokens={32768 - prompt_tokens}"
    assert hermes.metric("prefrontal_adjustments_total", field="n") == before + 1


@pytest.mark.parametrize("seed", [2**63 - 1, -(2**63), -2])
def test_any_seed_works_with_any_n(hermes, seed):
    assert len(hermes.chat(saying("Ash."), seed=seed, n=4)["choices"]) == 4


def test_the_content_fallback_is_marked_and_keeps_the_finish_reason(xml):
    reply = streamed(xml, saying("Add.\nSo it is 12.\n\n more words"), max_tokens=8)
    assert (reply["content"], reply["content_fallback"], reply["finish_reason"]) == (
        "So it is 12.",
        True,
        "length",
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"include_reasoning": False},
        {"response_format": {"type": "json_object"}},
        {"tools": [PUT], "tool_choice": "required"},
        {"tools": [PUT], "tool_choice": {"type": "function", "function": {"name": "put"}}},
    ],
)
def test_no_fallback_for_hidden_reasoning_a_format_or_a_forced_call(xml, fields):
    reply = whole(xml, saying("Secret sum of it all"), max_tokens=3, **fields)
    assert (reply["content"], reply["content_fallback"]) == ("", None)


@pytest.mark.parametrize("scope", ["answer", "all"])
def test_hidden_reasoning_is_not_in_the_logprobs(xml, scope):
    fields = {"include_reasoning": False, "logprobs": True, "top_logprobs": 2, "logprobs_scope": scope}
    reply = streamed(xml, saying("Secret sum.\n</think>\n\nPublic."), **fields)
    assert list(reply["logprobs"]) == ["content"]
    assert "Public." in spelled(reply["logprobs"]["content"])
    assert "Secret" not in json.dumps(reply)


def test_logprobs_follow_their_channels(hermes):
    reply = whole(hermes, saying(f"<think>Hm</think>Saving.{CALL}"), tools=[PUT], logprobs=True)
    texts = {channel: spelled(entries).strip() for channel, entries in reply["logprobs"].items()}
    assert texts == {"reasoning_content": "Hm", "content": "Saving.", "tool_calls": CALL.split("\n")[1]}


def test_scope_all_has_every_token_and_their_sum(hermes):
    reply = streamed(hermes, saying(f"{THOUGHT}Four.", step=3), logprobs=True, logprobs_scope="all")
    entries = reply["logprobs"]["content"]
    assert spelled(entries) == f"{THOUGHT}Four.<|im_end|>"
    assert [entry["logprob"] for entry in entries] == [-(at % 8 + 1) / 64 for at in range(reply["tokens"])]
    assert reply["cumulative_logprob"] == sum(entry["logprob"] for entry in entries)


def test_a_stop_string_ends_the_count_and_the_engines_request(hermes):
    reply = whole(hermes, saying("red green blue pink ", repeat=5000, step=7), stop=["en bl", "pink"])
    assert (reply["content"], reply["stop_reason"], reply["tokens"]) == ("red gre", "en bl", 3)
    wait_until(hermes.is_idle)


def test_stop_options(hermes):
    messages = saying("red green blue green pink")
    assert whole(hermes, messages, stop="green", include_stop_str_in_output=True)["content"] == "red green"
    assert whole(hermes, messages, stop="green", min_tokens=3)["content"] == "red green blue "
    (blue,) = hermes.post("/tokenize", prompt=" blue", add_special_tokens=False)["tokens"]
    reply = whole(hermes, messages, stop_token_ids=[blue])
    assert (reply["content"], reply["stop_reason"], reply["tokens"]) == ("red green", blue, 3)


def test_special_tokens_are_markup_unless_asked_for(hermes):
    messages = saying("a<|im_start|>b")
    assert whole(hermes, messages)["content"] == "ab"
    assert whole(hermes, messages, skip_special_tokens=False)["content"] == "a<|im_start|>b"


def test_token_ids(hermes):
    messages = saying(f"{THOUGHT}Four.", step=2)
    reply = hermes.chat(messages, return_token_ids=True)
    assert reply["prompt_token_ids"] == hermes.post("/tokenize", messages=messages)["tokens"]
    tokens = reply["choices"][0]["token_ids"]
    assert hermes.post("/detokenize", tokens=tokens)["prompt"] == f"{THOUGHT}Four.<|im_end|>"
    assert streamed(hermes, messages, return_token_ids=True)["token_ids"] == tokens


def test_a_continued_message_goes_on_in_its_own_channel(xml):
    messages = [*saying(" and white."), {"role": "assistant", "content": "It is red"}]
    reply = whole(xml, messages, continue_final_message=True, add_generation_prompt=False)
    assert (reply["reasoning"], reply["content"]) == ("", " and white.")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_aborted(hermes, stream):
    before = hermes.metric("vllm:request_success_total", finished_reason="abort")
    with hermes.open_stream(messages=saying("on and on ", repeat=10_000), n=2, stream=stream):
        wait_until(lambda: hermes.metric("vllm:num_requests_running") == 2)
    wait_until(hermes.is_idle)
    assert hermes.metric("vllm:request_success_total", finished_reason="abort") == before + 2


def test_models(keyed):
    assert [model.id for model in keyed.openai.models.list()] == ["pilot", "harbour"]
    assert keyed.openai.models.retrieve("harbour").max_model_len == 32768
    assert keyed.chat(saying("a"), model="harbour")["model"] == "harbour"
    with pytest.raises(openai.NotFoundError):
        keyed.openai.models.retrieve("absent")
