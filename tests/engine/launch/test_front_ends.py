import threading
from multiprocessing import Pipe
from unittest import mock

from app.engine.launch.pipe_messages import Death, DeathReport, FrontEndGone, Stage, TrialsOver
from app.engine.launch.supervisor import FrontEnds


def heard(pipes):
    """The stages that each front-end has been told of since this was last asked."""
    stages = [[] for _ in pipes]
    for pipe, own in zip(pipes, stages, strict=True):
        while pipe.poll():
            own.append(pipe.recv().stage)
    return stages


def test_front_ends_hold_trials_one_at_a_time_and_serve_together():
    ours, theirs = zip(Pipe(), Pipe(), strict=True)
    front_ends = FrontEnds(list(ours), 0, mock.Mock())
    front_ends.pass_on(Stage.READY, [b"", b""])
    assert heard(theirs) == [[Stage.READY, Stage.TRIALS], [Stage.READY]]
    for index, expected in enumerate([[[], [Stage.TRIALS]], [[Stage.SERVING]] * 2]):
        theirs[index].send(TrialsOver(0))
        front_ends.receive(ours[index])
        assert heard(theirs) == expected


def test_nobody_is_told_to_serve_an_engine_that_is_down():
    ours, theirs = Pipe()
    front_ends = FrontEnds([ours], 0, mock.Mock())
    front_ends.pass_on(Stage.READY, [b""])
    front_ends.tell_down()
    theirs.send(TrialsOver(0))
    theirs.send(DeathReport())
    assert front_ends.death_reports(threading.Event()) == [DeathReport()]
    assert heard([theirs]) == [[Stage.READY, Stage.TRIALS, Stage.DOWN]]


def test_a_front_end_that_has_died_is_named_to_the_others_and_never_waited_for():
    ours, theirs = zip(Pipe(), Pipe(), strict=True)
    front_ends = FrontEnds(list(ours), 0, mock.Mock())
    theirs[0].close()
    front_ends.tell_down()
    theirs[1].send(DeathReport())
    assert front_ends.death_reports(threading.Event()) == [DeathReport()]
    assert (theirs[1].recv().stage, theirs[1].recv()) == (Stage.DOWN, FrontEndGone(0))

    front_ends = FrontEnds(list(ours), 1, mock.Mock())
    front_ends.pass_on(Stage.READY, [b"", b""])
    theirs[1].send(TrialsOver(1))
    front_ends.receive(ours[1])
    assert heard(theirs[1:]) == [[Stage.READY, Stage.TRIALS, Stage.SERVING]]


def test_one_that_dies_in_its_trials_ends_the_start_and_nobody_is_blamed():
    ours, theirs = zip(Pipe(), Pipe(), strict=True)
    front_ends = FrontEnds(list(ours), 0, mock.Mock())
    front_ends.pass_on(Stage.READY, [b"", b""])
    theirs[0].close()
    assert front_ends.receive(ours[0]).death is Death.FROZEN
