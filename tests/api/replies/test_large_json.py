import re
import tracemalloc
from array import array
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.api.http import reply_responses
from app.api.replies.large_json import LongList, encode, json_pieces
from app.api.replies.reply import GenerationReply
from app.generation.delta import Delta, Transcript
from logprobs import Entry
from parsers import Kind
from tests.support.chat import CHAT
from tests.support.protocols import RESPONSES
from tests.support.replay import saying

VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(VALUES)
def test_the_pieces_are_the_encoders_text(value):
    assert b"".join(json_pieces(value)) == encode(value)


@pytest.mark.parametrize("count", [0, 1, 256, 100_000])
def test_no_piece_grows_with_a_list(count):
    numbers = list(range(count))
    value = {"a": [{"b": numbers, "c": array("i", numbers)}], "d": LongList(numbers, sorted), "e": np.ones(2)}
    pieces = list(json_pieces(value))
    assert (
        b"".join(pieces)
        == encode(value)
        == encode({"a": [{"b": numbers, "c": numbers}], "d": numbers, "e": [1.0] * 2})
    )
    assert max(map(len, pieces)) < 2000


SCRIPT = saying(["<think>", " hm" * 40, "</think>", " so" * 300])
BODIES = {
    CHAT: {"messages": SCRIPT, "n": 2, "logprobs": True, "top_logprobs": 3, "return_token_ids": True},
    "/v1/completions": {"prompt": SCRIPT[-1]["content"], "max_tokens": 999, "logprobs": 3},
    RESPONSES: {"input": SCRIPT, "top_logprobs": 3},
}


@pytest.mark.parametrize("path", BODIES)
def test_a_reply_in_chunks_is_the_same_reply(hermes, monkeypatch, path):
    def reply():
        response = hermes.http.post(path, json=BODIES[path] | {"seed": 1})
        body = response.json()
        return "content-length" in response.headers, body.get("choices") or body["output"][-1]["content"]

    monkeypatch.setattr(GenerationReply, "is_large", lambda self: False)
    has_length, plain = reply()
    monkeypatch.setattr(GenerationReply, "is_large", lambda self: True)
    assert has_length and reply() == (True, plain)
    monkeypatch.setattr(reply_responses, "_INLINE_BYTES", 100)
    monkeypatch.setattr(reply_responses, "_CHUNK_BYTES", 1000)
    assert reply() == (False, plain)


@pytest.mark.parametrize("place", ["in order", "by block"])
def test_a_transcript_keeps_a_token_with_twenty_alternatives_in_350_bytes(place):
    def entry(at):
        return Entry(at, -at / 3, 1, list(range(at, at + 20)), [-rank / 7 for rank in range(20)], at)

    transcript, count = Transcript(place), 3000
    tracemalloc.start()
    try:
        for at in range(count):
            transcript.extend([Delta(Kind.CONTENT, f" {at}", entries=[entry(at)])])
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size < 350 * count
    assert [*transcript.entries, *transcript.blocks[0].entries] == list(map(entry, range(count)))
    assert transcript.text(Kind.CONTENT) == "".join(f" {at}" for at in range(count))


@pytest.mark.parametrize(
    ("path", "fields", "limit"),
    [
        (CHAT, {"messages": SCRIPT, "logprobs": True, "top_logprobs": 7, "n": 2}, 250),
        (CHAT, {"messages": SCRIPT, "logprobs": True, "top_logprobs": 7, "n": 2, "stream": True}, None),
        (CHAT, {"messages": SCRIPT, "n": 4}, None),
        ("/v1/completions", {"prompt": ["a", "b"], "logprobs": 7, "max_tokens": 999}, 250),
        (RESPONSES, {"input": SCRIPT, "top_logprobs": 7, "stream": True}, 22),
    ],
)
def test_a_reply_that_keeps_logprobs_is_limited_to_what_fits(hermes, path, fields, limit):
    with mock.patch.dict(vars(hermes.core.service.settings), max_logprob_bytes=60_000):
        reply = hermes.http.post(path, json=fields)
    assert reply.status_code == 200
    assert re.findall(r"max_tokens=(\d+)", reply.headers.get("x-request-adjusted", "")) == [
        str(limit)
    ] * bool(limit)
