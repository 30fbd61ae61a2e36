import numpy as np
import pytest
import torch

from logprobs import read_prompt_rows, read_rows

IDS = [[7, 3, 7, 9], [4, 4, 1, 2]]
VALUES = [[-1.5, -0.5, -1.5, -np.inf], [np.nan, -0.25, -2.0, -3.0]]


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_rows_are_cut_to_the_alternatives_asked_for(array):
    first, second = read_rows((array(IDS), array(VALUES), array([2, 1]), None), top=2)
    assert (first.token_id, first.logprob, first.rank) == (7, -1.5, 2)
    assert (first.top_ids, first.top_logprobs) == ([3, 7], [-0.5, -1.5])
    assert second.top_ids == [4, 1]


def test_values_that_json_cannot_hold_are_floored():
    first, second = read_rows((np.array(IDS), np.array(VALUES), np.array([2, 1])), top=3)
    assert first.top_logprobs == [-0.5, -1.5, -9999.0]
    assert (second.logprob, second.top_logprobs) == (-9999.0, [-0.25, -2.0, -3.0])


def test_the_first_token_of_a_prompt_has_no_entry():
    assert read_prompt_rows(None, 1) == [None]
    entries = read_prompt_rows((np.array(IDS), np.array(VALUES), np.array([2, 1])), 0)
    assert [entry and entry.token_id for entry in entries] == [None, 7, 4]
