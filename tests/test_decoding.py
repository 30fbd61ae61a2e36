import json
import tracemalloc
from unittest import mock

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app import decoding
from app.api.limits import MAX_PROMPT_IDS
from app.decoding import (
    MAX_JSON_DEPTH,
    MAX_JSON_WEIGHT,
    MAX_LONE_SURROGATES,
    MAX_UNICODE_BYTES,
    check_weight,
    decode_arguments,
    normalize_json,
    normalize_text,
    weight_of,
)
from app.errors import ApiError

PIECES = ["\\ud83e", "\\uD83E", "\\udd9c", "\\uDD9C", "\\\\", "ud83e", "udd9c", "\\n", "\\u00e9", "é"]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8))
def test_halves_become_the_replacement_character_and_all_else_stays(pieces):
    written = f'"{"".join(pieces)}"'
    expected = json.loads(written).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert msgspec.json.decode(normalize_json(written.encode())) == expected
    assert decode_arguments(f'{{"key": {written}}}') == {"key": expected}


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_invalid_json_is_not_made_valid(byte):
    with pytest.raises((msgspec.DecodeError, UnicodeDecodeError)):
        msgspec.json.decode(normalize_json(b'"\\ud83e %b"' % byte))


def test_only_a_leading_byte_order_mark_is_dropped():
    assert normalize_text("\ufeffa\r\n\ufeffb\n") == "a\n\ufeffb\n"
    assert normalize_json('\ufeff"\ufeff"'.encode()) == '"\ufeff"'.encode()


def test_arguments_are_read_as_a_model_may_write_them():
    assert decode_arguments('{"a": "\n\0\\ud83e"}') == {"a": "\n\0\ufffd"}
    count = MAX_LONE_SURROGATES + 1
    assert decode_arguments('{"a": "' + "\\ud83e" * count + '"}') == {"a": "\ufffd" * count}
    assert decode_arguments('{"a":' * MAX_JSON_DEPTH + "1" + "}" * MAX_JSON_DEPTH)
    for text in ("[]", '{"a": ', '{"a":' * MAX_JSON_DEPTH + "[]" + "}" * MAX_JSON_DEPTH):
        assert decode_arguments(text) is None


def test_many_escapes_take_little_memory():
    body = b'"\\ud83d' + b"\\\\" * 2**20 + b'"'
    tracemalloc.start()
    try:
        normalize_json(body)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * len(body)


def test_the_limit():
    normalize_json(b"\\ud83d" * MAX_LONE_SURROGATES)
    with pytest.raises(ApiError, match=str(MAX_LONE_SURROGATES)):
        normalize_json(b"\\ud83d" * (MAX_LONE_SURROGATES + 1))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*PIECES, '\\"', '","', "[{,:", "plain text here"]), max_size=20),
    st.integers(12, 30),
)
def test_slices_change_nothing(pieces, size):
    text = f'["{"".join(pieces)}",1]'.encode()
    normalized, unicode_bytes = normalize_json(text), decoding._unicode_bytes(text)
    with mock.patch.object(decoding, "_SLICE_BYTES", size):
        assert normalize_json(text) == normalized
        assert decoding._unicode_bytes(text) == unicode_bytes
        with mock.patch.object(decoding, "_ESCAPES_PER_UNIT", 1000):
            assert weight_of(text) == 4 * len(json.loads(text)) - 1


def test_what_is_inside_strings_weighs_nothing():
    assert weight_of(b'{"a": [1, 2, 3], "b": "[{,:12345678901234567890"}') == weight_of(
        b'{"a":[1,2,3],"b":""}'
    )


@pytest.mark.parametrize(
    "body",
    [
        lambda: {"prompt": [123_456] * MAX_PROMPT_IDS, "max_tokens": 1},
        lambda: {"messages": [{"role": "user", "content": "if (a[0]) { b, c }\n" * 400_000 + "🦜"}]},
        lambda: {"messages": [{"role": "user", "content": "भाषा " * 800_000}]},
        lambda: {"messages": [{"role": "user", "content": ["é", "data:," + "A" * 30_000_000]}]},
    ],
    ids=["ids", "code", "escaped", "base64"],
)
def test_a_million_tokens_or_a_large_file_are_within_the_limits(body):
    check_weight(json.dumps(body()).encode())


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (lambda: b"[" + b"{}," * 300_000 + b"1]", MAX_JSON_WEIGHT),
        (lambda: b"[" + b'"\\\\",' * 300_000 + b"1]", MAX_JSON_WEIGHT),
        (lambda: b"[" + (b"9" * 4000 + b",") * 1000 + b"1]", MAX_JSON_WEIGHT),
        (lambda: b'"' + b"a" * MAX_UNICODE_BYTES + '🦜"'.encode(), MAX_UNICODE_BYTES),
        (lambda: b"[" + (b'"' + b"a" * 2**20 + b'\\u4e2d",') * 17 + b"1]", MAX_UNICODE_BYTES),
    ],
    ids=["objects", "strings", "digits", "one text", "many texts"],
)
def test_a_costly_text_is_refused_undecoded(text, limit):
    with pytest.raises(ApiError, match=str(limit)) as caught:
        check_weight(text())
    assert caught.value.status == 413


def test_larger_bodies_may_have_more_text():
    check_weight(b'"' + b"a" * MAX_UNICODE_BYTES + '🦜"'.encode(), max_body_bytes=2**26)
