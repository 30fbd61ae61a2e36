import math

from logprobs import Aligner, Entry
from tests.logprobs.plain import aligned_plainly


def aligner_of(*spans, keep_all=False):
    aligner = Aligner("answer", keep_all)
    for token, span in enumerate(spans):
        aligner.add(Entry(token, -0.25, 1, [], []), *span)
    return aligner


def released(aligner, position):
    return [(channel, entry.token_id, entry.offset) for channel, entry in aligner.release(position)]


def test_an_entry_waits_for_the_end_of_its_text():
    aligner = aligner_of((0, 4))
    aligner.claim("answer", 0, 2)
    assert released(aligner, 2) == []
    aligner.claim("answer", 2, 4)
    assert released(aligner, 4) == [("answer", 0, 0)]


def test_a_token_in_no_channel_has_no_entry_but_counts_in_the_sum():
    aligner = aligner_of((0, 3), (3, 8), (8, 10))
    aligner.claim("thought", 0, 3)
    aligner.claim("answer", 8, 10)
    assert released(aligner, math.inf) == [("thought", 0, 0), ("answer", 2, 0)]
    assert aligner.cumulative_logprob == -0.75


def test_a_token_in_two_channels_belongs_to_the_answer():
    aligner = aligner_of((0, 6))
    aligner.claim("call", 0, 2)
    aligner.claim("answer", 4, 6)
    assert released(aligner, 6) == [("answer", 0, 0)]


def test_keep_all_keeps_markers_at_their_place_in_the_answer():
    aligner = aligner_of((0, 2), (2, 7), keep_all=True)
    aligner.claim("answer", 0, 2)
    assert released(aligner, math.inf) == [("answer", 0, 0), ("answer", 1, 2)]


def test_passing_through_equals_the_three_steps():
    fast, plain, start = Aligner("answer"), Aligner("answer"), 0
    for channel, length in [("thought", 3), ("answer", 2), ("call", 5), ("answer", 1)]:
        entry, same = (Entry(0, -0.25, 1, [], []) for _ in range(2))
        assert fast.pass_through(entry, channel, length)
        assert aligned_plainly(plain, same, channel, start, start + length) == [(channel, entry)]
        start += length
    assert fast.cumulative_logprob == plain.cumulative_logprob
    assert not aligner_of((0, 1)).pass_through(entry, "answer", 1)
