"""Runs the real supervisor with `--device auto`, and breaks the driver when the first launch has ended.

Prints the device of each launch that got as far as its configuration, and then why the supervisor gave up.
"""

import os
import sys
import threading
from multiprocessing import Pipe
from pathlib import Path

from app.cli.flags import parse_serve_flags
from app.engine.device import allow_cpu_fallback
from app.engine.launch.pipe_messages import DeathReport, Notice, Stage
from app.engine.launch.supervisor import Supervisor
from tests.gpu.cuda_platform.stub_driver import FAULT_VARIABLE


class _Supervisor(Supervisor):
    def _run_once(self, front_ends):
        end = super()._run_once(front_ends)
        # No model loads on the stub driver, and a first launch that loads none is not repeated.
        self._is_loaded = True
        Path(os.environ[FAULT_VARIABLE]).touch()
        return end


def _stand_in_for_a_front_end(pipe):
    while True:
        match pipe.recv():
            case Notice(stage=Stage.CONFIGURED, payload=config):
                print("on the CPU" if b"CpuExecutor" in config else "on a GPU", flush=True)
            case Notice(stage=Stage.DOWN):
                pipe.send(DeathReport())


if __name__ == "__main__":
    settings, flags = parse_serve_flags([*sys.argv[1:], "--max-engine-restarts", "1"])
    allow_cpu_fallback(settings.device)
    ours, theirs = Pipe()
    threading.Thread(target=_stand_in_for_a_front_end, args=[theirs], daemon=True).start()
    supervisor = _Supervisor(settings, flags, [ours], give_up=lambda: None)
    supervisor.run()
    print(supervisor.failure)
