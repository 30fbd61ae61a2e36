import time

import pytest

from app.engine.engine_request import Sender
from app.engine.launch.blame import Blame
from app.engine.launch.pipe_messages import (
    Death,
    DeathReport,
    Diagnosis,
    HoldOff,
    InterruptedSequence,
    RequestOnTrial,
)

FAILED, KILLED, FROZEN = Death
KEY, ADDRESS = Sender(b"digest"), Sender("192.0.2.1")


def lost(**positions):
    """One front-end's losses. Sequences with the same first letter are of the same request."""
    return DeathReport(
        tuple(InterruptedSequence(name, name[:1].encode(), at) for name, at in positions.items())
    )


def tried(request_hash, sender=KEY, arrival=0):
    return [DeathReport(), DeathReport(on_trial=RequestOnTrial(request_hash, sender, arrival))]


def test_a_suspect_is_near_where_it_was_at_an_earlier_death_on_any_front_end():
    blame = Blame()
    assert blame.diagnose([lost(a1=50, a2=50, b=10), lost(c=0)], FAILED) == Diagnosis()
    assert blame.diagnose([lost(c=0, d=0), lost(a3=52, b=200)], FAILED) == Diagnosis(
        frozenset({"a3", "c"}), suspects_unresumed=True
    )


def test_a_frozen_engine_casts_no_suspicion():
    blame = Blame()
    assert [blame.diagnose([lost(a=5)], death) for death in (FROZEN, KILLED, FROZEN)] == [Diagnosis()] * 3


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
        blame.diagnose([lost(a=5)], in_service)
    assert blame.diagnose(tried(b"a"), in_trial).culprit == culprit


def test_a_sender_with_a_culprit_is_suspected_at_once_and_no_other_is():
    blame = Blame()
    blame.diagnose([lost(a=0)], FAILED)
    assert blame.diagnose(tried(b"a"), FAILED) == Diagnosis(culprit=b"a")
    running = DeathReport(
        (InterruptedSequence("b", b"b", 7, KEY), InterruptedSequence("c", b"c", 7, ADDRESS))
    )
    assert blame.diagnose([running], FAILED) == Diagnosis(frozenset({"b"}))


def test_faults_that_strike_one_trial_after_another_hold_nobody_off():
    blame = Blame()
    diagnoses = [blame.diagnose(tried(b"%d" % number), FAILED) for number in range(6)]
    assert diagnoses == [Diagnosis(culprit=b"0")] + [Diagnosis(is_retrial=True)] * 5


@pytest.mark.parametrize("sender", [KEY, ADDRESS])
def test_holds_grow_and_end_only_the_replies_of_a_key_that_had_a_culprit_in_flight(sender):
    blame = Blame()
    holds = [blame.diagnose(tried(name, sender), FAILED).hold for name in (b"a", b"b", b"b")]
    assert holds == [None, None, HoldOff(sender, 60)]
    assert blame.diagnose(tried(b"c", sender), FAILED).hold == HoldOff(
        sender, 240, ends_replies=sender is KEY
    )
    later = [blame.diagnose(tried(name, sender, time.time()), FAILED).hold for name in (b"d", b"e", b"f")]
    assert later == [HoldOff(sender, seconds) for seconds in (960, 3600, 3600)]
