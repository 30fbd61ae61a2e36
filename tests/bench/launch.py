"""Starts the three servers on the replay engine, and stops them."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from importlib.metadata import distribution
from pathlib import Path

import psutil

from tests.bench.client import BenchError
from tests.bench.server import Server
from tests.support.server import replay_environment
from tests.support.templates import SMOLLM3

_BIN = Path(sys.executable).parent
_PARSERS = ["--reasoning-parser", "qwen3", "--tool-call-parser", "hermes"]
# The replay engine can't take a prompt in chunks, so a step has room for a long one beside all the rest.
_ENGINE = ["--max-num-seqs", "2048", "--max-num-batched-tokens", "262144", "--enforce-eager"]
_START_SECONDS = 600


def _command(name, port):
    serve = ["serve", SMOLLM3, "--max-model-len", "131072", "--host", "127.0.0.1", "--port", str(port)]
    python_only = ["--enable-auto-tool-choice", "--disable-uvicorn-access-log"]
    return {
        "prefrontal": [_BIN / "prefrontal", *serve, *_ENGINE],
        "vllm": [_BIN / "vllm", *serve, *_PARSERS, *python_only, *_ENGINE],
        "vllm-rs": [distribution("vllm").locate_file("vllm/vllm-rs"), *serve, *_PARSERS, "--", *_ENGINE],
    }[name]


class Launch:
    """A context manager. `wait_ready` is separate, so that all servers can load at the same time."""

    def __init__(self, name, folder):
        self._log, timeline, port = folder / f"{name}.log", folder / f"{name}.timeline", _free_port()
        env = replay_environment(
            step_ms=20,
            REPLAY_TIMELINE=str(timeline),
            VLLM_ALLOW_LONG_MAX_MODEL_LEN="1",
            PATH=f"{_BIN}{os.pathsep}{os.environ['PATH']}",  # vllm-rs starts its engine with `python3`.
        )
        with self._log.open("w") as log:
            self._process = psutil.Popen(
                _command(name, port), env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._server = Server(port, self._process.pid, timeline)
        self._family = {self._process}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._note_family()
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.terminate()
        try:
            psutil.wait_procs([self._process], timeout=20)
        finally:
            for process in self._family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def wait_ready(self):
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            self._note_family()
            with contextlib.suppress(OSError, BenchError):
                if self._server.model:
                    return self._server
            time.sleep(0.5)
        raise BenchError(f"it did not start; its log ends: {self._log.read_text(errors='replace')[-600:]}")

    def _note_family(self):
        """A server that dies leaves its engine behind, where it can no longer be found as a child."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family.update(self._process.children(recursive=True))


def attach(port, pid):
    timeline = psutil.Process(pid).environ().get("REPLAY_TIMELINE")
    return Server(port, pid, timeline and Path(psutil.Process(pid).cwd(), timeline))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
