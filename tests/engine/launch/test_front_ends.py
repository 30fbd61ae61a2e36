import threading
from multiprocessing import Pipe

from app.engine.launch.front_ends import FrontEnds
from app.engine.launch.messages import Losses, Stage, TrialsOver


def heard(pipes):
    """The stages that each front-end has been told of since this was last asked."""
    stages = [[] for _ in pipes]
    for pipe, own in zip(pipes, stages, strict=True):
        while pipe.poll():
            own.append(pipe.recv().stage)
    return stages


def test_front_ends_hold_trials_one_at_a_time_and_serve_together():
    ours, theirs = zip(Pipe(), Pipe(), strict=True)
    front_ends = FrontEnds(list(ours), 0)
    front_ends.pass_on(Stage.READY, [b"", b""])
    assert heard(theirs) == [[Stage.READY, Stage.TRIALS], [Stage.READY]]
    for index, expected in enumerate([[[], [Stage.TRIALS]], [[Stage.SERVING]] * 2]):
        theirs[index].send(TrialsOver(0))
        front_ends.hear(ours[index])
        assert heard(theirs) == expected


def test_nobody_is_told_to_serve_an_engine_that_is_down():
    ours, theirs = Pipe()
    front_ends = FrontEnds([ours], 0)
    front_ends.pass_on(Stage.READY, [b""])
    front_ends.tell_down()
    theirs.send(TrialsOver(0))
    theirs.send(Losses())
    assert front_ends.losses(threading.Event()) == [Losses()]
    assert heard([theirs]) == [[Stage.READY, Stage.TRIALS, Stage.DOWN]]
