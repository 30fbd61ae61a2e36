"""Removes the shared memory that a killed engine leaves in /dev/shm.

Python does that already: its resource tracker, a process of its own, is told of each segment and semaphore,
and removes those that are left when its pipe closes. But children share their parent's tracker, and the
server's lives on. So each start of the engine gets one of its own, outside the group that is killed.
"""

import multiprocessing
import os
import subprocess
import sys
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection

_TRACK = "import sys; from multiprocessing.resource_tracker import main; main(int(sys.argv[1]))"
_TRACKER_EXIT_SECONDS = 5


def start_tracker() -> tuple[subprocess.Popen[bytes], Connection]:
    """It cleans up and exits when every copy of the returned end of its pipe has been closed."""
    reading, writing = multiprocessing.Pipe(duplex=False)
    with reading:
        # It would warn of each thing that it removes.
        command = [sys.executable, "-W", "ignore", "-c", _TRACK, str(reading.fileno())]
        return subprocess.Popen(command, pass_fds=[reading.fileno()], process_group=0), writing


def use_tracker(pipe: Connection) -> None:
    """For this process and its children. `multiprocessing` hands a tracker to a child in the same way."""
    resource_tracker._resource_tracker._fd = os.dup(pipe.fileno())  # type: ignore[attr-defined]


def await_tracker(tracker: subprocess.Popen[bytes]) -> None:
    try:
        tracker.wait(_TRACKER_EXIT_SECONDS)
    except subprocess.TimeoutExpired:  # A process that has left the group holds the pipe.
        tracker.kill()
        tracker.wait()
