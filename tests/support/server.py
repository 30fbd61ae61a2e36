"""Runs the real `prefrontal` command on a loopback port."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.replay import REPLAY_PATH
from tests.support.templates import SMOLLM3, TEMPLATES

COMMAND = str(Path(sys.executable).with_name("prefrontal"))
XML_TEMPLATE = ("--chat-template", str(TEMPLATES / "qwen3_6.jinja"))
KEYS = {"ada": "sk-ada-5b1f0c", "capped": "sk-capped-77e2", "unnamed": "sk-flag-90aa"}


def wait_until(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} did not hold within {seconds} s"
        time.sleep(0.05)
    return result


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if "PREFRONTAL_" not in k and k != "PYTHONPATH"}
    return inherited | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"} | variables


def replay_environment(step_ms=1, **variables):
    return environment(PYTHONPATH=str(REPLAY_PATH), REPLAY_STEP_MS=str(step_ms), **variables)


class Server:
    """A context manager. `wait_ready` is separate, so that tests can watch the start."""

    def __init__(self, *arguments, env=None, key=None, verify=True):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        with self._out.open("w") as out, self._err.open("w") as err:
            command = [COMMAND, "serve", *map(str, arguments), "--port", "0"]
            self.process = subprocess.Popen(command, env=env or environment(), stdout=out, stderr=err)
        self.url = wait_until(self._announced_url, what="an open port")
        self.port = int(self.url.rpartition(":")[2])
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=300, trust_env=False, verify=verify
        )
        options = {"api_key": key or "none", "max_retries": 0, "timeout": 900}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **options)

    @classmethod
    def replay(cls, *arguments, step_ms=1, env=None, **options):
        """SmolLM3's tokenizer and template, on the engine that plays scripts."""
        env = replay_environment(step_ms, **(env or {}))
        return cls(SMOLLM3, "--max-model-len", 32768, *arguments, env=env, **options)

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

    def is_ready(self):
        return self.http.get("/ready").status_code == 200

    @property
    def log(self):
        return self._err.read_text()

    @property
    def request_log(self):
        return [json.loads(line) for line in self._out.read_text().splitlines() if line.startswith("{")]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def engines(self):
        return [each for each in self.descendants() if "EngineCore" in " ".join(each.cmdline())]

    def chat(self, messages, **fields):
        return self.post("/v1/chat/completions", messages=messages, **fields)

    def post(self, path, **body):
        """The JSON of a request that must succeed."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        """The data of each event of a stream, without the closing [DONE]."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
        return [json.loads(line) for line in lines if line != "[DONE]"]

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def open_stream(self, path="/v1/chat/completions", key=None, receive_buffer=None, **body):
        """A raw socket on which a request has been sent and nothing read."""
        payload = json.dumps({"stream": True} | body).encode()
        connection = socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.port))
        authorization = f"Bearer {key}" if key else self.http.headers.get("authorization", "none")
        head = f"POST {path} HTTP/1.1\r\nhost: test\r\nauthorization: {authorization}\r\n"
        connection.sendall(f"{head}content-length: {len(payload)}\r\n\r\n".encode() + payload)
        return connection

    def is_idle(self):
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "prefrontal_open_sequences")
        return not any(map(self.metric, gauges))

    def _announced_url(self):
        found = re.search(r"Listening on (\S+);", self.log)
        return found[1] if found else not self._check_running()

    def _check_running(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        return True
