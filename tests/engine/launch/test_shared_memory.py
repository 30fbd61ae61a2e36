import multiprocessing
import os
import signal
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

from app.engine.launch.process_group import await_tracker, start_tracker, use_tracker


def die_holding_a_segment(tracker, names):
    use_tracker(tracker)
    segment = SharedMemory(create=True, size=1)
    names.send(segment.name)
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_segment_of_a_killed_process_is_removed():
    tracker, pipe = start_tracker()
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=die_holding_a_segment, args=(pipe, theirs))
    process.start()
    process.join()
    segment = Path("/dev/shm", ours.recv())
    assert segment.exists()
    pipe.close()
    await_tracker(tracker)
    assert not segment.exists()
