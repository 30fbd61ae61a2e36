"""The searches for cycles give what their definitions give, however they skip."""

import random
import runpy
from array import array

import numpy as np
import pytest
from vllm.sampling_params import RepetitionDetectionParams
from vllm.v1.core.sched import utils

from app.engine import token_cycles
from app.engine.token_cycles import LOOP_NOTICE, MAX_PERIOD, LoopFinder, ends_in_repetition, loop_length


def first_loop(tokens, max_period):
    """The definition: the first length at which some period has repeated for its `loop_length`."""
    tokens, lengths = np.array(tokens), []
    for period in range(1, min(max_period, len(tokens) - 1) + 1):
        places = np.arange(len(tokens) - period)
        matches = places - np.maximum.accumulate(np.where(tokens[period:] == tokens[:-period], -1, places))
        lengths += (np.flatnonzero(matches >= loop_length(period) - period)[:1] + period + 1).tolist()
    return min(lengths, default=None)


def tangled(rng, length, longest):
    """Cycles that break off, nest and return, over so few tokens that they also overlap by chance."""
    tokens = []
    while len(tokens) < length:
        tokens += rng.choices(range(3), k=rng.randint(1, 4))
        period = rng.randint(1, min(len(tokens), rng.choice([4, longest // 4, longest])))
        for _ in range(rng.randrange(rng.choice([longest // 3, longest, 3 * period + 2]))):
            tokens.append(tokens[-period])
    return tokens


def read(tokens):
    return LoopFinder().read(memoryview(array("i", tokens)))


def read_in_steps(tokens, rng):
    finder, output = LoopFinder(), array("i")
    while len(output) < len(tokens):
        output.extend(tokens[len(output) : len(output) + rng.choice([1, 4, 100, 1000])])
        if (found_at := finder.read(memoryview(output))) is not None:
            return found_at
    return None


@pytest.mark.parametrize("period", [1, 2, 3, 7, 64, 127, 128, 129, 240, 511, 512, 1023, MAX_PERIOD])
def test_a_loop_is_found_in_time_wherever_it_starts(period):
    # These ids include 0, and those that would be surrogates as characters.
    cycle = [(55_000 + 7 * at) * (at > 0) for at in range(period)]
    length = max(512, 4 * period) - LOOP_NOTICE
    for start in (0, 1, 239, 497, 5000):
        tokens = [*range(200_000, 200_000 + start), *(cycle * length)[:length]]
        assert read(tokens[:-1] + list(range(100_000, 101_000))) is None
        assert read(tokens) == read(tokens + cycle) == len(tokens)


def test_a_longer_period_is_no_loop():
    assert read([*range(MAX_PERIOD + 1)] * 8) is None


def test_one_changed_token_starts_the_count_again():
    rows = [token for row in range(50) for token in [row, *[1000, 1001] * 240]]
    assert read(rows) is None


def test_skipping_changes_nothing_at_a_small_scale(monkeypatch):
    for name, value in {"LOOP_TOKENS": 24, "LOOP_NOTICE": 2, "MAX_PERIOD": 20, "_RARE_MATCH": 3}.items():
        monkeypatch.setattr(token_cycles, name, value)
    rng, found = random.Random(0), []
    for _ in range(600):
        tokens = tangled(rng, 150, 24)
        found.append(first_loop(tokens, 20))
        assert read(tokens) == read_in_steps(tokens, rng) == found[-1], tokens
    assert None in found and len(set(found)) > 50


@pytest.mark.sampled(20)
@pytest.mark.parametrize("seed", range(60))
def test_nor_at_the_real_one(seed):
    rng = random.Random(seed)
    tokens = tangled(rng, 6000, 520)
    assert read(tokens) == read_in_steps(tokens, rng) == first_loop(tokens, MAX_PERIOD)


def test_repetition_detection_answers_as_vllms_own_check():
    original = runpy.run_path(utils.__file__)["check_sequence_repetition"]  # Ours has replaced it.
    rng, answers = random.Random(0), []
    for _ in range(300):
        tokens, largest = tangled(rng, 60, 16), rng.randint(0, 16)
        params = RepetitionDetectionParams(largest, rng.randint(0, largest), rng.randint(2, 5))
        for length in range(1, len(tokens)):
            answers.append(original(tokens[:length], params))
            assert ends_in_repetition(tokens[:length], params) == answers[-1], (tokens[:length], params)
    assert 0.05 < sum(answers) / len(answers) < 0.95
