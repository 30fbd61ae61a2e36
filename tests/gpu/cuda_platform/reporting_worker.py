"""A worker that writes down what it finds in its process, and then fails the launch."""

import gc
import json
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

import psutil
import torch
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.v1.worker.worker_base import WorkerBase


class Worker(WorkerBase):
    def __init__(self, vllm_config, rank, **_):
        if rank != 0:
            threading.Event().wait()  # The launch must not fail before the first has reported.
        process = psutil.Process()
        facts = {
            "title": process.cmdline()[0].strip(),
            "name": multiprocessing.current_process().name,
            "may_have_children": not multiprocessing.current_process().daemon,
            "on_main_thread": threading.current_thread() is threading.main_thread(),
            "environment": dict(os.environ),
            "handlers": {each.name: _name(signal.getsignal(each)) for each in signal.Signals},
            "blocked_signals": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
            "streams": [_name(type(sys.stdout)), _name(type(sys.stderr))],
            "collector": [gc.isenabled(), gc.get_threshold()],
            "switch_interval": sys.getswitchinterval(),
            "torch_threads": torch.get_num_threads(),
            "has_used_cuda": torch.cuda.is_initialized(),
            # If these changed between launches, each restart would compile the model again.
            "compile_cache_keys": compute_env_and_config_hashes(vllm_config)[:2],
            "ancestors": [each.pid for each in process.parents()],
        }
        Path(os.environ["WORKER_REPORT"]).write_text(json.dumps(facts))
        raise RuntimeError("The worker has reported.")


def _name(thing):
    return getattr(thing, "__qualname__", str(thing))
