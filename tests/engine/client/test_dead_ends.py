from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.engine.client.inputs import _check_no_dead_end
from app.errors import ApiError

STOP = 0
TOKENS = st.integers(0, 3)


def gets_stuck(params, output=()):
    """By trying every output."""
    if len(output) == params.max_tokens:
        return False
    left = set(params.allowed_token_ids)
    for *start, last in params.bad_words_token_ids:
        if not start or list(output[-len(start) :]) == start:
            left.discard(last)
    if len(output) < params.min_tokens:
        left.discard(STOP)
    return not left or any(gets_stuck(params, (*output, token)) for token in left - {STOP})


@pytest.mark.slow
@settings(max_examples=1000, derandomize=True, deadline=None)
@given(
    st.lists(TOKENS, min_size=1, max_size=3),
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), max_size=5),
    st.integers(0, 3),
    st.integers(1, 5),
)
def test_a_request_is_refused_just_when_some_output_gets_stuck(allowed, bad_words, min_tokens, max_tokens):
    params = SimpleNamespace(
        allowed_token_ids=allowed,
        bad_words_token_ids=bad_words,
        min_tokens=min_tokens,
        max_tokens=max_tokens,
        all_stop_token_ids={STOP},
    )
    try:
        _check_no_dead_end(params)
    except ApiError:
        assert gets_stuck(params)
    else:
        assert not gets_stuck(params)
