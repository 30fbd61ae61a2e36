"""One launch of the engine, as a process group that can't outlive the server or leave anything behind."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.util import get_temp_dir

import psutil

from app.engine import TRACEBACKS_VARIABLE
from app.engine.launch.engine_host import run_host
from app.engine.launch.pipe_messages import Death
from app.settings import Settings

_TRACK = "import sys; from multiprocessing.resource_tracker import main; main(int(sys.argv[1]))"
_TRACKER_EXIT_SECONDS = 5

# A server that gets SIGKILL can't stop its engine, which would go on holding the GPU. So the group's leader
# is a shell that does nothing but read a pipe from the server. The pipe closes however the server ends. The
# shell then removes the folder of the engine's sockets ($0), and kills its whole group.
_DEAD_MANS_SWITCH = 'trap "" INT TERM HUP; read _; rm -rf "$0"; kill -KILL 0'
_EXIT_SECONDS = 30


class EngineGroup:
    """Starts the engine host in a new process group, and ends that group."""

    def __init__(self, settings: Settings, flags: list[str]) -> None:
        self._sockets = tempfile.mkdtemp(prefix="prefrontal-")
        self._switch = subprocess.Popen(
            ["/bin/sh", "-c", _DEAD_MANS_SWITCH, self._sockets], stdin=subprocess.PIPE, process_group=0
        )
        context = multiprocessing.get_context("spawn")
        self.reports, theirs = context.Pipe(duplex=False)
        os.environ["VLLM_RPC_BASE_PATH"] = self._sockets
        os.environ[TRACEBACKS_VARIABLE] = "logged" if settings.log_tracebacks else "hidden"
        self._tracker, to_tracker = start_tracker()
        self._host = context.Process(
            target=_run_in_group,
            args=(settings, flags, self._switch.pid, theirs, to_tracker),
            name="EngineHost",
        )
        self._host.start()
        theirs.close()
        to_tracker.close()

    def is_alive(self) -> bool:
        return self._host.is_alive()

    def host_death(self) -> Death:
        """How the host died, once it has exited or closed its pipe. It may have been the engine itself."""
        self._host.join(_EXIT_SECONDS)
        return Death.of_exit(self._host.exitcode)

    def is_frozen(self) -> bool:
        """Whether a signal has stopped one of its processes."""
        return psutil.STATUS_STOPPED in _statuses(self._switch.pid)

    def end(self, grace_seconds: float) -> None:
        """Kill the group, and return once none of its processes is left to hold the GPU."""
        group = self._switch.pid
        if grace_seconds:
            self._host.terminate()
            self._host.join(grace_seconds)
        self._host.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
        self._host.join()
        self._switch.communicate()
        deadline = time.monotonic() + _EXIT_SECONDS
        while _statuses(group) - {psutil.STATUS_ZOMBIE} and time.monotonic() < deadline:
            time.sleep(0.05)
        # As a container's first process, the server inherits the orphans and must reap them.
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-group, os.WNOHANG)[0]:
                pass
        await_tracker(self._tracker)
        self._host.close()
        self.reports.close()
        shutil.rmtree(self._sockets, ignore_errors=True)


def _run_in_group(
    settings: Settings, flags: list[str], group: int, supervisor: Connection, tracker: Connection
) -> None:
    os.setpgid(0, group)
    use_tracker(tracker)
    _make_temp_folder()
    run_host(settings, flags, supervisor)


def _make_temp_folder() -> None:
    """Make the temporary folder of `multiprocessing` now, inside the one that goes with the group.

    It serves a process and its children, and a kill would leave it behind. TMPDIR stays, since compilers
    cache there.
    """
    tempfile.tempdir = os.environ["VLLM_RPC_BASE_PATH"]
    get_temp_dir()
    tempfile.tempdir = None


def _statuses(group: int) -> set[str]:
    statuses = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group:
                statuses.add(psutil.Process(pid).status())
    return statuses


def start_tracker() -> tuple[subprocess.Popen[bytes], Connection]:
    """Start a process that removes the shared memory which a killed engine leaves in /dev/shm.

    It is Python's resource tracker, which is told of each segment and semaphore, and removes those that are
    left when every copy of the returned pipe has been closed. Children would share the server's tracker,
    which lives on. So each launch gets one of its own, outside the group that is killed.
    """
    reading, writing = multiprocessing.Pipe(duplex=False)
    with reading:
        # It would warn of each thing that it removes.
        command = [sys.executable, "-W", "ignore", "-c", _TRACK, str(reading.fileno())]
        return subprocess.Popen(command, pass_fds=[reading.fileno()], process_group=0), writing


def use_tracker(pipe: Connection) -> None:
    """Make this process and its children report to a tracker, in the way that `multiprocessing` does."""
    resource_tracker._resource_tracker._fd = os.dup(pipe.fileno())  # type: ignore[attr-defined]


def await_tracker(tracker: subprocess.Popen[bytes]) -> None:
    """Wait for a tracker to clean up and exit, or else kill it."""
    try:
        tracker.wait(_TRACKER_EXIT_SECONDS)
    except subprocess.TimeoutExpired:  # A process that has left the group holds the pipe.
        tracker.kill()
        tracker.wait()
