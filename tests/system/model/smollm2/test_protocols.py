"""What Messages and Responses need real weights to show: the prefix cache, grammars and processors."""

import json

import anthropic
import openai
import pytest

from tests.support.protocols import MESSAGES, RESPONSES, named_events

pytestmark = pytest.mark.slow


def asking(text):
    return [{"role": "user", "content": text}]


def test_counted_tokens_are_those_read_and_those_cached(smollm2):
    fields = {"model": smollm2.model, "system": "Count the gulls. " * 12, "messages": asking("Go.")}
    count = smollm2.anthropic.messages.count_tokens(**fields).input_tokens
    smollm2.post(MESSAGES, max_tokens=1, **fields)
    start, *_, ending, _ = named_events(smollm2, MESSAGES, max_tokens=1, **fields)
    for usage in (start["message"]["usage"], ending["usage"]):
        assert usage["cache_read_input_tokens"] > 0
        assert usage["input_tokens"] + usage["cache_read_input_tokens"] == count


def test_a_schema_holds_in_messages(smollm2):
    schema = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    config = {"format": {"type": "json_schema", "schema": schema | {"additionalProperties": False}}}
    fields = {"messages": asking("Is rain wet?"), "temperature": 0, "max_tokens": 30}
    reply = smollm2.post(MESSAGES, output_config=config, **fields)
    assert json.loads(reply["content"][0]["text"]).keys() == {"wet"}


def test_a_failure_in_a_messages_stream_is_an_error_event(smollm2):
    fields = {"model": smollm2.model, "messages": asking("Count to ten."), "max_tokens": 30}
    failing = {"logits_processors": [{"name": "say", "args": {"ids": [70] * 8}}]}
    *earlier, error = named_events(smollm2, MESSAGES, **fields, **failing)
    assert error["type"] == "error" and earlier[-1]["type"] == "content_block_delta"
    with pytest.raises(anthropic.APIStatusError, match="processor"):
        list(smollm2.anthropic.messages.create(stream=True, extra_body=failing, **fields))


def test_a_schema_holds_in_responses(smollm2):
    schema = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    form = {"type": "json_schema", "name": "sky", "schema": schema | {"additionalProperties": False}}
    fields = {"input": "Is rain wet?", "temperature": 0, "max_output_tokens": 30}
    (item,) = smollm2.post(RESPONSES, text={"format": form}, **fields)["output"]
    assert json.loads(item["content"][0]["text"]).keys() == {"wet"}


def test_a_failure_in_a_responses_stream_is_an_error_event(smollm2):
    fields = {"input": "Count to ten.", "logits_processors": [{"name": "say", "args": {"ids": [70] * 8}}]}
    *_, error, failed = events = named_events(smollm2, RESPONSES, **fields)
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["response"]["error"]["message"] == error["message"]
    assert [item["status"] for item in failed["response"]["output"]] == ["incomplete"]
    assert not any(event["type"].endswith((".done", ".completed")) for event in events)
    with pytest.raises(openai.APIError, match="processor"):
        list(smollm2.openai.responses.create(input="", stream=True, extra_body=fields))
