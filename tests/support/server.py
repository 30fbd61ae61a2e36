"""Runs the real `prefrontal` command on a loopback port."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.client import Client, wait_until
from tests.support.replay import REPLAY_PATH
from tests.support.templates import GRANITE, SMOLLM2, SMOLLM3, SMOLVLM

COMMAND = str(Path(sys.executable).with_name("prefrontal"))
# An image that is twice as wide as it is high gets three tiles, not nine.
SMOLVLM_TILES = {"size": {"longest_edge": 1024}}


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_engine(process):
    try:
        return "EngineCore" in " ".join(process.cmdline())
    except psutil.NoSuchProcess:  # A grammar's process lives for a moment.
        return False


def environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if "PREFRONTAL_" not in k and k != "PYTHONPATH"}
    return inherited | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"} | variables


def replay_environment(step_ms=1, **variables):
    # It has no driver that a fork could break, and a spawned engine would import vLLM once more.
    variables.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    return environment(PYTHONPATH=str(REPLAY_PATH), REPLAY_STEP_MS=str(step_ms), **variables)


class Server(Client):
    """A context manager. `wait_ready` is separate, so that tests can watch the start."""

    def __init__(self, *arguments, env=None, key=None, verify=True):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        with self._out.open("w") as out, self._err.open("w") as err:
            command = [COMMAND, "serve", *map(str, arguments), "--port", "0"]
            self.process = subprocess.Popen(command, env=env or environment(), stdout=out, stderr=err)
        try:
            super().__init__(wait_until(self._announced_url, what="an open port"), key, verify)
        except BaseException:
            self.process.kill()
            raise

    @classmethod
    def replay(cls, *arguments, step_ms=1, env=None, **options):
        """SmolLM3's tokenizer and template, on the engine that plays scripts."""
        env = replay_environment(step_ms, **(env or {}))
        return cls(SMOLLM3, "--max-model-len", 32768, *arguments, env=env, **options)

    @classmethod
    def smollm2(cls, *arguments):
        """The real SmolLM2-135M-Instruct on the CPU, with prefill chunks of 64 tokens."""
        flags = [
            *("--device", "cpu", "--dtype", "float32", "--max-model-len", 2048),
            *("--max-num-seqs", 16, "--max-num-batched-tokens", 64),
            *(
                "--logits-processor",
                *(f"{n}=tests.support.processors:{n}" for n in ("say", "explode", "show_seed")),
            ),
        ]
        env = environment(PYTHONPATH=str(Path(__file__).parents[2]), OMP_NUM_THREADS="1")
        return cls(SMOLLM2, *arguments, *flags, env=env)

    @classmethod
    def granite(cls, *arguments):
        """The real granite-4.0-350m on the CPU: a small model that was trained to call tools."""
        flags = ["--device", "cpu", "--dtype", "float32", "--max-model-len", 1024, "--max-num-seqs", 4]
        return cls(GRANITE, *flags, *arguments, env=environment(OMP_NUM_THREADS="1"))

    @classmethod
    def smolvlm(cls, *arguments):
        """The real SmolVLM-256M-Instruct on the CPU. Its prefill chunks of 48 tokens end inside images."""
        flags = ["--device", "cpu", "--dtype", "float32", "--max-model-len", 2048, "--max-num-seqs", 4]
        flags += ["--max-num-batched-tokens", 48, "--mm-processor-kwargs", json.dumps(SMOLVLM_TILES)]
        return cls(SMOLVLM, *flags, *arguments, env=environment(OMP_NUM_THREADS="1"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
            self._folder.cleanup()

    def wait_ready(self, seconds=600):
        wait_until(lambda: self._check_running() and self.is_ready(), seconds, "readiness")
        self.model = self.http.get("/v1/models").json()["data"][0]["id"]
        return self

    @property
    def log(self):
        return self._err.read_text()

    @property
    def request_log(self):
        return [json.loads(line) for line in self._out.read_text().splitlines() if line.startswith("{")]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def engines(self):
        return [each for each in self.descendants() if is_engine(each)]

    def _announced_url(self):
        found = re.search(r"Listening on (\S+);", self.log)
        return found[1] if found else not self._check_running()

    def _check_running(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        return True
