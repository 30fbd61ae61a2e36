"""Bad input gets a 4xx that names its cause, and never reaches the engine."""

import json
import socket

import pytest

from app.api import limits
from app.decoding import MAX_JSON_WEIGHT
from tests.prompt.samples import tool_loop
from tests.support.chat import CHAT, PUT
from tests.support.replay import REPORT, read_report, saying

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
REFUSED = [
    ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "logit_bias"),
    ({"logit_bias": {"cat": 1}}, "logit_bias"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"),
    ({"allowed_token_ids": list(range(1025))}, "allowed_token_ids"),
    ({"allowed_token_ids": []}, "allowed_token_ids"),
    ({"allowed_token_ids": [10**7]}, "allowed_token_ids"),
    ({"stop_token_ids": list(range(128)), "min_tokens": 1}, "stop_token_ids"),
    ({"stop_token_ids": list(range(500))}, "stop_token_ids"),
    ({"stop_token_ids": [10**7]}, "stop_token_ids"),
    ({"stop_token_ids": [1.5]}, "stop_token_ids"),
    ({"bad_words": [""]}, "bad_words"),
    ({"bad_words": [f"{n} " * 200 for n in range(20)]}, "bad word"),
    ({"seed": 2**63}, "seed"),
    ({"top_k": 1.5}, "top_k"),
    ({"temperature": 3}, "temperature"),
    ({"temperature": "nan"}, "temperature"),
    ({"repetition_penalty": 1e-300}, "repetition_penalty"),
    ({"priority": 2**31}, "priority"),
    ({"cache_salt": ""}, "cache_salt"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"prompt_logprobs": 21}, "prompt logprobs"),
    ({"logits_processors": [{"name": "os:system"}]}, "Unknown logits processor"),
    ({"logits_processors": [{"name": "no_repeat_ngram", "args": {"bogus": 1}}]}, "bogus"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "narrator" * 9, "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "only text"),
    ({"modalities": ["text", "audio"]}, "modalities"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"guided_json": {}}, "structured_outputs"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
    ({"response_format": {"type": "json_object"}, "continue_final_message": True}, "continued"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [PUT], "tool_choice": {"type": "function", "function": {"name": "get"}}}, "'get'"),
    ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
    ({"return_token_ids": True, "include_reasoning": False}, "hidden"),
    ({"messages": saying() * (limits.MAX_MESSAGES + 1)}, str(limits.MAX_MESSAGES)),
    ({"tools": [PUT] * (limits.MAX_TOOLS + 1)}, str(limits.MAX_TOOLS)),
    ({"stop": ["a"] * (limits.MAX_STOPS + 1)}, str(limits.MAX_STOPS)),
    ({"stop": "a" * (limits.MAX_STOP_LENGTH + 1)}, str(limits.MAX_STOP_LENGTH)),
    ({"chat_template_kwargs": dict.fromkeys(map(str, range(65)), 1)}, str(limits.MAX_TEMPLATE_KWARGS)),
]
ODD = [
    {"top_k": 10**30, "top_p": 0, "temperature": 1e-300},
    {"top_k": 5.0, "seed": "7", "max_tokens": 9.0, "n": True, "temperature": 1},
    {"logit_bias": {"5": 1e30}, "stop": [""], "stop_token_ids": list(range(100)), "min_tokens": 1},
    {"cache_salt": "a/b@c\0" * 100, "use_beam_search": False, "modalities": ["text"], "user": "u"},
    {"tools": [], "tool_choice": "auto", "stream_options": {"include_usage": None}},
]


@pytest.mark.parametrize(("fields", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_refused(hermes, fields, cause):
    response = hermes.http.post(CHAT, json={"messages": saying("a"), "stream": True, **fields})
    assert response.status_code == 400
    error = response.json()["error"]
    assert cause in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("fields", ODD)
def test_odd_values_that_mean_something_are_served(hermes, fields):
    assert hermes.chat(saying("Ash"), **fields)["choices"][0]["message"]["content"] == "Ash"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "JSON"),
        (b"[]", "object"),
        (b'{"messages": [', "JSON"),
        (b'{"temperature": NaN}', "JSON"),
        (b'{"messages": [{"role": "user", "content": "caf\xe9"}]}', "UTF-8"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_bodies_that_are_not_a_request(hermes, body, cause):
    response = hermes.http.post(CHAT, content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_body_with_a_bom_or_half_a_pair_is_read(xml):
    text = json.dumps({"messages": [{"role": "user", "content": f"\ud83e|🦜|\\ud83e {REPORT}"}]})
    reply = xml.http.post(CHAT, content=text.encode("utf-8-sig")).json()
    assert "\ufffd|🦜|\\ud83e" in read_report(reply["choices"][0]["message"]["reasoning_content"])["prompt"]


def test_half_a_pair_gives_the_prompt_of_a_replacement_character_anywhere(xml):
    def prompt_ids(text):
        tool = {"type": "function", "function": {"name": "tide", "description": text}}
        messages = [
            {"role": "system", "content": text},
            *tool_loop({text: [text]}, result=text, reasoning=text),
            *tool_loop(json.dumps({text: text})),
            *tool_loop("{" + text),
        ]
        bodies = ({"messages": messages, "tools": [tool]}, {"prompt": text})
        return [xml.http.post("/tokenize", content=json.dumps(body)).json()["tokens"] for body in bodies]

    assert prompt_ids("snip \ud83e") == prompt_ids("snip \ufffd")


@pytest.mark.parametrize("words", [40_000, 2_000_000])
def test_a_prompt_past_the_context(hermes, words):
    response = hermes.http.post(CHAT, json={"messages": [{"role": "user", "content": "word " * words}]})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_past_the_limit(keyed, chunked):
    body = b" " * (2**20 + 1)
    response = keyed.http.post(CHAT, content=iter([body]) if chunked else body)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_a_body_of_very_many_values(hermes):
    assert hermes.http.post(CHAT, content=b'{"a": [%b0]}' % (b"0," * MAX_JSON_WEIGHT)).status_code == 413


def test_headers_without_end(hermes):
    with socket.create_connection(("127.0.0.1", hermes.port), 30) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nx: " + b"a" * 2**16)
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_unknown_routes_have_the_error_shape(hermes):
    assert hermes.http.get("/v2/chat").json()["error"]["code"] == "unknown_route"
    assert hermes.http.get(CHAT).status_code == 405
