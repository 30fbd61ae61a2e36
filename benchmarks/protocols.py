"""The three protocols, as far as the benchmark speaks them: a streamed request, and its reply's usage."""

import json
from typing import NamedTuple


class Usage(NamedTuple):
    prompt_tokens: int
    output_tokens: int


class Chat:
    path = "/v1/chat/completions"
    last_event = b"data: [DONE]"
    limit_field = "max_tokens"

    @staticmethod
    def body(model, messages, **fields):
        options = {"stream": True, "stream_options": {"include_usage": True}}
        return json.dumps({"model": model, "messages": messages, **options, **fields}).encode()

    @staticmethod
    def usage(events):
        usage = _data(events[-2])["usage"]
        return Usage(usage["prompt_tokens"], usage["completion_tokens"])


class Responses:
    path = "/v1/responses"
    last_event = (b"event: response.completed", b"event: response.incomplete")
    limit_field = "max_output_tokens"

    @staticmethod
    def body(model, messages, **fields):
        options = {"stream": True, "store": False}
        return json.dumps({"model": model, "input": messages, **options, **fields}).encode()

    @staticmethod
    def usage(events):
        usage = _data(events[-1])["response"]["usage"]
        return Usage(usage["input_tokens"], usage["output_tokens"])


class Chained(Responses):
    """Only a conversation's first request has its history. The others name the response before them."""

    @staticmethod
    def continuing(body, events):
        request = json.loads(body)
        earlier = _data(events[-1])["response"]["id"]
        # A turn's two messages, and the replay engine's script.
        return json.dumps(
            request | {"input": request["input"][-3:], "previous_response_id": earlier}
        ).encode()


class Messages:
    path = "/v1/messages"
    last_event = b"event: message_stop"
    limit_field = "max_tokens"

    @staticmethod
    def body(model, messages, **fields):
        options = {"stream": True, "max_tokens": 4096, "thinking": {"type": "adaptive"}}
        return json.dumps({"model": model, "messages": messages, **options, **fields}).encode()

    @staticmethod
    def usage(events):
        usage = _data(events[0])["message"]["usage"] | _data(events[-2])["usage"]
        return Usage(usage["input_tokens"], usage["output_tokens"])


def _data(event):
    return json.loads(event.partition(b"data: ")[2])
