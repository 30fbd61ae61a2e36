import pytest

from app.engine.launch.blame import Blame
from app.engine.launch.messages import Casualty, Death, Losses, Verdict

FAILED, KILLED, FROZEN = Death


def lost(**positions):
    """One front-end's losses. Sequences with the same first letter are of the same request."""
    return Losses(tuple(Casualty(name, name[:1].encode(), at) for name, at in positions.items()))


def test_a_suspect_is_near_where_it_was_at_an_earlier_death_on_any_front_end():
    blame = Blame()
    assert blame.judge([lost(a1=50, a2=50, b=10), lost(c=0)], FAILED) == Verdict()
    assert blame.judge([lost(c=0, d=0), lost(a3=52, b=200)], FAILED) == Verdict(frozenset({"a3", "c"}))


def test_a_frozen_engine_casts_no_suspicion():
    blame = Blame()
    assert [blame.judge([lost(a=5)], death) for death in (FROZEN, KILLED, FROZEN)] == [Verdict()] * 3


@pytest.mark.parametrize(
    ("in_service", "in_trial", "culprit"),
    [
        (FAILED, FAILED, b"a"),
        (KILLED, FAILED, b"a"),
        (KILLED, KILLED, b"a"),
        (FAILED, KILLED, None),
        (FAILED, FROZEN, None),
    ],
)
def test_a_signal_during_the_search_for_another_culprit_convicts_nobody(in_service, in_trial, culprit):
    blame = Blame()
    for _ in range(2):
        blame.judge([lost(a=5)], in_service)
    assert blame.judge([Losses(), Losses(on_trial=b"a")], in_trial).culprit == culprit
