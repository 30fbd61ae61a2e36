"""Responses and Messages as a strict client takes them: each event checked, and the stream folded."""

import json

from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from pydantic_core import from_json

from tests.support.replay import read_report

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
_RESPONSE_EVENT, _MESSAGE_EVENT = TypeAdapter(ResponseStreamEvent), TypeAdapter(RawMessageStreamEvent)
_VARYING = ("id", "call_id", "created_at", "completed_at", "input_tokens_details")
_CACHE_DEPENDENT = ("input_tokens", "cache_read_input_tokens")


def xml_call(name, **arguments):
    """A call as the model of the `xml` server writes it."""
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def broken_xml_call(name, **arguments):
    """Words stand outside any parameter, so the call is past repair."""
    return xml_call(name, **arguments).replace("</function>", "and then the rest\n</function>")


def named_events(server, path, **body):
    return events_of(server.http.post(path, json=body | {"stream": True}))


def events_of(reply):
    assert reply.status_code == 200, reply.text
    *frames, rest = reply.text.split("\n\n")
    assert rest == ""
    events = []
    for frame in frames:
        if not frame.startswith(":"):
            name, data = frame.splitlines()
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


def respond(server, **body):
    """The whole response, once the stream has been found to say the same."""
    whole = server.post(RESPONSES, **body)
    Response.model_validate(whole, strict=True)
    assert comparable(fold_response(named_events(server, RESPONSES, **body))) == comparable(whole)
    return whole


def message(server, **body):
    """The whole message, once the stream has been found to say the same."""
    body = {"max_tokens": 4000} | body
    whole = server.post(MESSAGES, **body)
    Message.model_validate(whole, strict=True)
    assert comparable(fold_message(named_events(server, MESSAGES, **body))) == comparable(
        whole | {"content": list(map(_as_streamed, whole["content"]))}
    )
    return whole


def _as_streamed(block):
    """A whole reply may hold an unfinished call's JSON as text, where the SDK reads what it can of it."""
    if block.get("outcome") in ("cut", "broken") and (arguments := block["input"].get("partial_arguments")):
        return block | {"input": from_json(arguments, allow_partial=True)}
    return block


def comparable(value):
    """Without what differs between two runs of one request."""
    if isinstance(value, dict):
        return {k: comparable(v) for k, v in value.items() if k not in (*_VARYING, *_CACHE_DEPENDENT)}
    return list(map(comparable, value)) if isinstance(value, list) else value


def is_json(arguments):
    """As agents read a call's arguments: to them, none at all are an empty object."""
    try:
        json.loads(arguments or "{}")
    except ValueError:
        return False
    return True


def fold_response(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        _RESPONSE_EVENT.validate_python(event, strict=True)
    if events[0]["response"]["background"]:
        assert events[1]["type"] == "response.queued"
        events = [events[0], *events[2:]]
    created, begun, *middle, last = events
    final = last["response"]
    assert (created["type"], begun["type"]) == ("response.created", "response.in_progress")
    assert (created["response"]["id"], created["response"]["output"]) == (final["id"], [])
    assert last["type"] == f"response.{final['status']}"
    places = [event["output_index"] for event in middle]
    assert places == sorted(places) and set(places) == set(range(len(final["output"])))
    for index, item in enumerate(final["output"]):
        own = [event for event in middle if event["output_index"] == index]
        _check_item(item, [event for event in own if "summary_index" not in event])
        summary = "".join(event.get("delta", "") for event in own if "summary_index" in event)
        assert summary == "".join(part["text"] for part in item.get("summary", ()))
    return final


def _check_search(item, events):
    """It has no deltas. One that can't be run has no arguments, and no last event."""
    is_runnable = item.get("outcome") in (None, "repaired")
    assert item["status"] == ("completed" if is_runnable else "incomplete")
    added, *rest = events
    assert (added["type"], added["item"]["status"]) == ("response.output_item.added", "in_progress")
    assert [(event["type"], event["item"]) for event in rest] == [
        ("response.output_item.done", item)
    ] * is_runnable
    assert is_runnable or item["arguments"] == {}


def _check_compaction(item, events):
    added, *signs_of_life, done = events
    assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
    assert {(each["type"], each["item_id"]) for each in signs_of_life} == {
        ("response.compaction.compacting", item["id"])
    }
    assert (done["type"], done["item"]) == ("response.output_item.done", item)


def _check_item(item, events):
    if item["type"] == "compaction":
        return _check_compaction(item, events)
    if item["type"] == "tool_search_call":
        return _check_search(item, events)
    stem, key = {
        "reasoning": ("reasoning_text", "text"),
        "message": ("output_text", "text"),
        "function_call": ("function_call_arguments", "arguments"),
        "custom_tool_call": ("custom_tool_call_input", "input"),
    }[item["type"]]
    holder = item["content"][0] if "content" in item else item
    deltas = [event for event in events if event["type"] == f"response.{stem}.delta"]
    assert "".join(event["delta"] for event in deltas) == holder[key]
    assert [entry for event in deltas for entry in event.get("logprobs", [])] == holder.get("logprobs", [])
    if "call_id" in item:
        is_runnable = item.get("outcome") in (None, "repaired")
        assert item["status"] == ("completed" if is_runnable else "incomplete")
        assert is_json(item[key]) == is_runnable if key == "arguments" else is_runnable or not item[key]
    if "content" in item:
        before, after = ["content_part.added"], [f"{stem}.done", "content_part.done", "output_item.done"]
    elif item["status"] == "completed":
        before, after = [], [f"{stem}.done", "output_item.done"]
    else:
        before, after = [], ["output_item.done"] if key == "arguments" else []
    expected = ["output_item.added", *before, *[f"{stem}.delta"] * len(deltas), *after]
    assert [event["type"].removeprefix("response.") for event in events] == expected
    assert events[0]["item"]["status"] == "in_progress"
    assert all((event.get("item_id") or event["item"]["id"]) == item["id"] for event in events)
    for event in (event for event in events if event["type"].endswith(".done")):
        assert event.get("item", item) == item and event.get("part", holder) == holder
        assert event.get(key, holder[key]) == holder[key]
    return None


def fold_message(events):
    for event in events:
        _MESSAGE_EVENT.validate_python(event, strict=True)
    start, *middle, ending, stop = events
    assert [each["type"] for each in (start, ending, stop)] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    content, block = [], None
    for event in middle:
        assert event["index"] == len(content)
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block = dict(event["content_block"])
        elif event["type"] == "content_block_delta":
            ((key, text),) = ((key, text) for key, text in event["delta"].items() if key != "type")
            block[key] = block.get(key, "") + text
        else:
            if block["type"] == "tool_use":
                arguments = block.pop("partial_json")
                assert is_json(arguments) == (event.get("outcome") in (None, "repaired"))
                block["input"] = from_json(arguments, allow_partial=True)
            content.append(block | {key: event[key] for key in event.keys() & {"schema_error", "outcome"}})
            block = None
    assert block is None
    usage = start["message"]["usage"] | ending["usage"]
    return start["message"] | ending["delta"] | {"content": content, "usage": usage}


def prompt_of(server, path, **body):
    """The text that the engine was given. The body holds `REPORT`."""
    if path == MESSAGES:
        block = server.post(path, **body | {"max_tokens": 20000, "stream": False})["content"][0]
        return read_report(block.get("thinking") or block["text"])["prompt"]
    item = server.post(path, **body | {"stream": False})["output"][0]
    return read_report(item["content"][0]["text"])["prompt"]
