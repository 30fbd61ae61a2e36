"""Starts the three servers on the replay engine, and stops them."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from benchmarks.client import BenchError
from benchmarks.server import Server
from benchmarks.setups import DEFAULT
from tests.support.server import replay_environment
from tests.support.templates import SMOLLM3

_BIN = Path(sys.executable).parent
_CHECKOUT = Path(__file__).parents[1]
_PARSERS = ["--reasoning-parser", "qwen3", "--tool-call-parser", "hermes"]
# The replay engine can't take a prompt in chunks, so a step has room for a long one beside all the rest.
_ENGINE = ["--max-num-seqs", "2048", "--max-num-batched-tokens", "262144", "--enforce-eager"]
_START_SECONDS = 600


@cache
def _model_folder(model):
    """All but the weights. With a folder no server asks the hub, whose mirrors vllm-rs can't always read."""
    return snapshot_download(
        model, allow_patterns=["*.json", "*.jinja", "*.txt"], ignore_patterns="*.index.*"
    )


def _command(name, port, setup, folder):
    model = [_model_folder(setup.model), "--served-model-name", setup.model, "--max-model-len", "200000"]
    serve = ["serve", *model, "--host", "127.0.0.1", "--port", str(port)]
    store = ["--store", folder / "responses.db"] if setup.has_store else []
    # SmolVLM has no markers for reasoning or calls.
    parsers = _PARSERS if setup.model == SMOLLM3 else []
    python_only = ["--disable-uvicorn-access-log", *(["--enable-auto-tool-choice"] if parsers else [])]
    return {
        "prefrontal": [_BIN / "prefrontal", *serve, *store, *_ENGINE],
        "vllm": [_BIN / "vllm", *serve, *parsers, *python_only, *_ENGINE],
        "vllm-rs": [distribution("vllm").locate_file("vllm/vllm-rs"), *serve, *parsers, "--", *_ENGINE],
    }[name]


class Launch:
    """A context manager. `wait_ready` is separate, so that all servers can load at the same time."""

    def __init__(self, name, folder, program=None, setup=DEFAULT, **variables):
        """`program` takes the place of the server's executable, and `variables` go into its environment."""
        self._log, timeline, port = folder / f"{name}.log", folder / f"{name}.timeline", _free_port()
        env = replay_environment(
            step_ms=20,
            REPLAY_TIMELINE=str(timeline),
            VLLM_WORKER_MULTIPROC_METHOD=setup.start_method,
            VLLM_ALLOW_LONG_MAX_MODEL_LEN="1",
            VLLM_ENABLE_RESPONSES_API_STORE=str(int(setup.has_store)),
            PATH=f"{_BIN}{os.pathsep}{os.environ['PATH']}",  # vllm-rs starts its engine with `python3`.
            **variables,
        )
        if name == "prefrontal":  # The environment may have another checkout installed.
            env["PYTHONPATH"] += f"{os.pathsep}{_CHECKOUT}"
        executable, *arguments = _command(name, port, setup, folder)
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [*(program or [executable]), *arguments],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._server = Server(port, self.process.pid, timeline, self._log)
        self._family = {self.process}
        self._is_stopping = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ask_to_stop()
        try:
            psutil.wait_procs([self.process], timeout=5)
        finally:
            for process in self._family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def ask_to_stop(self):
        if self._is_stopping:
            return
        self._is_stopping = True
        self._note_family()
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.terminate()

    def wait_ready(self, seconds=_START_SECONDS):
        """It looks at least once, however short the time."""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None:
            self._note_family()
            with contextlib.suppress(OSError, BenchError):
                self._server.check_ready()
                return self._server
            if time.monotonic() > deadline:
                break
            time.sleep(0.5)
        raise BenchError(f"it did not start; its log ends: {self._log.read_text(errors='replace')[-600:]}")

    def _note_family(self):
        """A server that dies leaves its engine behind, where it can no longer be found as a child."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family.update(self.process.children(recursive=True))


def attach(port, pid):
    timeline = psutil.Process(pid).environ().get("REPLAY_TIMELINE")
    return Server(port, pid, timeline and Path(psutil.Process(pid).cwd(), timeline))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
