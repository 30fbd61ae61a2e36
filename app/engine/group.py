"""One start of the engine, as a process group that can't outlive the server."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import tempfile
import time

import psutil

from app.engine.host import run_host
from app.settings import Settings

# The pipe closes however the server ends, SIGKILL included. The shell then takes its whole group with it.
_DEAD_MANS_SWITCH = 'trap "" INT TERM HUP; read _; rm -rf "$0"; kill -KILL 0'
_EXIT_SECONDS = 30


class EngineGroup:
    def __init__(self, settings: Settings, flags: list[str]) -> None:
        self._sockets = tempfile.mkdtemp(prefix="prefrontal-")
        self._switch = subprocess.Popen(
            ["/bin/sh", "-c", _DEAD_MANS_SWITCH, self._sockets], stdin=subprocess.PIPE, process_group=0
        )
        context = multiprocessing.get_context("spawn")
        self.reports, theirs = context.Pipe(duplex=False)
        os.environ["VLLM_RPC_BASE_PATH"] = self._sockets
        self._host = context.Process(
            target=run_host, args=(settings, flags, self._switch.pid, theirs), name="EngineHost"
        )
        self._host.start()
        theirs.close()

    def is_alive(self) -> bool:
        return self._host.is_alive()

    def end(self, grace_seconds: float) -> None:
        """Return once no process of the group is left to hold the GPU."""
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
        while any(_is_running_in(group, pid) for pid in psutil.pids()) and time.monotonic() < deadline:
            time.sleep(0.05)
        # As a container's first process, the server inherits the orphans and must reap them.
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-group, os.WNOHANG)[0]:
                pass
        self.reports.close()
        shutil.rmtree(self._sockets, ignore_errors=True)


def _is_running_in(group: int, pid: int) -> bool:
    try:
        return os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False
