import json
import tracemalloc

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.api.http.surrogates import without_lone_surrogates
from app.api.limits import MAX_LONE_SURROGATES
from app.errors import ApiError

PIECES = ["\\ud83e", "\\uD83E", "\\udd9c", "\\uDD9C", "\\\\", "ud83e", "udd9c", "\\n", "\\u00e9", "é"]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8))
def test_halves_become_the_replacement_character_and_all_else_stays(pieces):
    written = f'"{"".join(pieces)}"'
    expected = json.loads(written).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert msgspec.json.decode(without_lone_surrogates(written.encode())) == expected


def test_invalid_json_is_not_made_valid():
    with pytest.raises(msgspec.DecodeError):
        msgspec.json.decode(without_lone_surrogates(b'"\\ud83e \0"'))


def test_many_escapes_take_little_memory():
    body = b'"\\ud83d' + b"\\\\" * 2**20 + b'"'
    tracemalloc.start()
    try:
        without_lone_surrogates(body)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * len(body)


def test_the_limit():
    without_lone_surrogates(b"\\ud83d" * MAX_LONE_SURROGATES)
    with pytest.raises(ApiError, match=str(MAX_LONE_SURROGATES)):
        without_lone_surrogates(b"\\ud83d" * (MAX_LONE_SURROGATES + 1))
