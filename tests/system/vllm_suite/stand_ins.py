"""The servers that stand in for those which vLLM's tests ask for: ours, and `vllm serve` as the control.

A real server takes long to start. So a test's flags are cut down to those that change a reply, the tests of
one model run together, and a server stays until a test needs another.
"""

import json
import os
import re
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import httpx
import psutil
import yaml
from huggingface_hub import snapshot_download

from app.cli.flag_table import FLAG_RULES, Refused, Unneeded
from app.engine.plugins.cpu.plugin import DEVICE_VARIABLE
from tests.conftest import local_server
from tests.support.adapters import write_adapter
from tests.support.binaries import free_port
from tests.support.client import wait_until
from tests.support.server import COMMAND, Server, environment, replay_environment
from tests.support.templates import GRANITE, SMOLLM2, SMOLLM3

SETUP = yaml.safe_load(Path(__file__).with_name("stand_ins.yaml").read_text())
_MODELS = {"smollm2": SMOLLM2, "granite": GRANITE, "scripted": SMOLLM2, "reasoning": SMOLLM3}
_SCRIPTED = ("scripted", "reasoning")
# Replies are short, and the same in each run unless a test sets a temperature.
_DEFAULTS = json.dumps({"temperature": 0, "max_new_tokens": 160})
_REAL_FLAGS = {
    "--max-model-len": ["2048"],
    "--dtype": ["float32"],
    "--max-num-seqs": ["16"],
    "--override-generation-config": [_DEFAULTS],
    "--enable-prompt-tokens-details": [],
    "--enable-prompt-token-ids": [],
}
_CONTROL_FLAGS = {
    "scripted": [],
    "reasoning": ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"],
    "smollm2": [],
    "granite": ["--enable-auto-tool-choice", "--tool-call-parser", "granite4"],
}


def matches(pattern, test):
    """Whether the pattern, in which `*` is any text, is the test's name or that of its file or function."""
    return bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))) + r"((::|\[|/).*)?", test))


def stand_in_for(test):
    """The name of the model that answers this test."""
    return next(name for pattern, name in SETUP["models"].items() if matches(pattern, test))


def in_order(tests):
    return sorted(tests, key=lambda test: (stand_in_for(test), test))


class Servers(ExitStack):
    """Starts our server for each test that needs another than the last."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._running = self._url = None
        self._scripts = folder / "scripts.json"
        self._scripts.write_text(json.dumps(_scripts()))
        self._adapter = write_adapter(folder / "adapter", {"model.layers.0.self_attn.q_proj": (576, 576)})

    def model_for(self, test):
        """The folder of the stand-in's tokenizer and configuration."""
        return snapshot_download(_MODELS[stand_in_for(test)], allow_patterns=["*.json", "*.jinja", "*.txt"])

    def url_for(self, test, words, variables):
        stand_in = stand_in_for(test)
        flags = self._flags(stand_in, words)
        variables = {name: value for name, value in variables.items() if name in SETUP["variables"]}
        if self._running != (stand_in, flags, variables):
            self.close()
            self._url = self.enter_context(self._serve(stand_in, flags, variables))
            self._running = stand_in, flags, variables
        return self._url

    def _flags(self, stand_in, words):
        """A flag that we refuse is left out too, so that only the tests which need it fail."""
        flags = {
            flag: values
            for flag, values in _by_flag(words).items()
            if flag not in SETUP["ignored_flags"] and not isinstance(FLAG_RULES.get(flag), Refused | Unneeded)
        }
        flags["--served-model-name"] = SETUP["names"]
        flags |= {"--max-model-len": ["8192"]} if stand_in in _SCRIPTED else _REAL_FLAGS
        if stand_in == "smollm2":
            flags |= {"--enable-lora": [], "--lora-modules": [f"zephyr-lora={self._adapter}"]}
        return flags

    @contextmanager
    def _serve(self, stand_in, flags, variables):
        words = [*_words(flags), "--reasoning-field", "reasoning", "--store", self._folder / "responses.db"]
        if stand_in in _SCRIPTED:
            # The stub engine reads no flags.
            options = {"max_model_len": flags["--max-model-len"], "max_logprobs": flags.get("--max-logprobs")}
            options = {name: int(values[0]) for name, values in options.items() if values}
            with mock.patch.dict(os.environ, variables, REPLAY_SCRIPTS=str(self._scripts)):
                server = local_server(*words, model=_MODELS[stand_in], **options)
            with server:
                yield server.url
            return
        env = environment(OMP_NUM_THREADS="1", **variables)
        with Server(_MODELS[stand_in], "--device", "cpu", *words, env=env) as server:
            yield server.wait_ready().url


class ControlServers(Servers):
    """Starts `vllm serve` instead, with the same flags, on our CPU executor or the replay engine."""

    @contextmanager
    def _serve(self, stand_in, flags, variables):
        variables = variables | {
            "VLLM_ENABLE_RESPONSES_API_STORE": "1",
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        }
        env = environment(OMP_NUM_THREADS="1", **{DEVICE_VARIABLE: "cpu"}, **variables)
        if stand_in in _SCRIPTED:
            env = replay_environment(REPLAY_SCRIPTS=str(self._scripts), **variables)
        port, log = free_port(), self._folder / "control.log"
        command = [Path(COMMAND).with_name("vllm"), "serve", _MODELS[stand_in], *_words(flags)]
        command += [*_CONTROL_FLAGS[stand_in], "--enforce-eager", "--host", "127.0.0.1", "--port", str(port)]
        with log.open("w") as output:
            process = psutil.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

        def is_ready():
            assert process.poll() is None, log.read_text()[-5000:]
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return httpx.get(f"http://127.0.0.1:{port}/health", timeout=600, trust_env=False).is_success

        try:
            wait_until(is_ready, 600, "the start of vllm serve")
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in (*process.children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()


def _scripts():
    """Each answer comes after a thought if the prompt is SmolLM3's, and asks for one."""
    scripts = {}
    answers = dict.fromkeys(SETUP["long_answers"], SETUP["thought"] * 200) | SETUP["answers"]
    for pattern, answer in answers.items():
        reasoned = f"<think>\n{SETUP['thought']}\n</think>\n{answer}"
        scripts[f"(?s)Reasoning Mode: /think.*(?:{pattern})"] = {"text": reasoned}
        scripts[f"(?s){pattern}"] = {"text": answer}
    return scripts


def _by_flag(words):
    """Each flag of a command line, with its values."""
    flags = {}
    for word in words:
        if word.startswith("--"):
            flag, _, value = word.partition("=")
            values = flags[flag.replace("_", "-")] = [value] if value else []
        else:
            values.append(word)
    return flags


def _words(flags):
    return [word for flag, values in flags.items() for word in (flag, *values)]
