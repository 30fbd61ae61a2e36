"""A front-end in the test's own process, over the stub engine. It starts in a second, on a real socket.

All local servers share one event loop, one tokenizer and one set of metrics, so a test compares a
metric with its value before.
"""

import asyncio
import copy
import json
import math
import socket
import tempfile
import threading
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import uvloop
from vllm.config import DeviceConfig, ModelConfig, SchedulerConfig, StructuredOutputsConfig, VllmConfig

from app.cli.flags import parse_serve_flags
from app.engine.client.checkpoint import Checkpoint
from app.engine.client.engine import Connector
from app.engine.client.stats import Stats
from app.engine.constraints import install_grammar_backend
from app.engine.controls import EngineMode
from app.engine.device import Device
from app.errors import engine_lost, shutting_down
from app.generation.admission import Admission, SharedCounts
from app.generation.served_model import ServedModel
from app.generation.service import Service
from app.keys import load_keys
from app.lora_adapters import Registry
from app.pooling.pooling_model import PoolingModel
from app.runtime.front_end import HttpServer
from app.settings import Settings
from parsers import Vocabulary
from tests.support.client import Client
from tests.support.stub_engine import StubEngine
from tests.support.templates import SMOLLM3

MAX_MODEL_LEN = 32768
MAX_NUM_SEQS = 4
_FOLDER = tempfile.TemporaryDirectory()


class LocalService:
    """The core over a stub engine, with no HTTP. `flags` are Prefrontal's own, not vLLM's.

    `model_options` go to vLLM's `ModelConfig`.
    """

    def __init__(self, *flags, model=SMOLLM3, max_model_len=MAX_MODEL_LEN, **model_options):
        settings, _ = parse_serve_flags([model, *map(str, flags)])
        options = json.dumps(model_options)
        self.config = _config(model, max_model_len, options)
        self.service = service_for(settings)
        checkpoint = copy.copy(_checkpoint(model, max_model_len, options))
        checkpoint.names = settings.served_model_name or [model]
        with mock.patch.object(Vocabulary, "from_tokenizer", _vocabulary):
            self.model = (PoolingModel if checkpoint.pooling else ServedModel)(checkpoint, settings)
        self.connector = Connector(checkpoint, self.model.vocabulary.pieces, 0, 1, self.service.mode)
        self.connector._stats = _stats()  # A process can register vLLM's metrics only once.
        self.stub = None

    async def attach(self):
        """Start a new stub engine, and join it on the running loop."""
        engine = await asyncio.to_thread(self.connector.connect, self.config, self.start_stub())
        engine.start(600, lambda *why: self.service.detach(engine_lost()))
        await engine.learn_task()
        self.service.attach(self.model, engine)

    async def detach(self):
        self.service.detach(shutting_down())
        await asyncio.to_thread(self.stop_stub)

    def start_stub(self, steps=math.inf):
        """Returns its addresses."""
        self._sockets = tempfile.TemporaryDirectory()
        addresses = {f"{way}_address": f"ipc://{self._sockets.name}/{way}" for way in ("input", "output")}
        self.stub = StubEngine(self.config, self.model.checkpoint.tokenizer, addresses)
        self.stub.steps_left = steps
        self.stub.start()
        return addresses

    def stop_stub(self):
        self.stub.stop()
        self._sockets.cleanup()


class LocalServer(Client):
    """A context manager, with the methods of a real `Server` that need no process."""

    def __init__(self, *flags, key=None, **options):
        self.core = LocalService(*flags, **options)
        self.model = self.core.model.name
        self.request_log = _request_log()
        listener = socket.create_server(("127.0.0.1", 0))
        super().__init__(f"http://127.0.0.1:{listener.getsockname()[1]}", key)
        self._http_server = HttpServer(self.core.service)
        self._start_engine()
        self._serving = asyncio.run_coroutine_threadsafe(self._http_server.serve(listener), _loop())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self._stop_engine()
        self._http_server.stop(1)
        self._serving.result(60)
        self.core.model.compiler.close()  # Its process has 130 MB.

    def _start_engine(self):
        on_loop(self.core.attach())

    def _stop_engine(self):
        on_loop(self.core.detach())


def service_for(settings):
    """The service of a lone front-end, before it has a model."""
    keys = load_keys(settings)
    adapters = Registry(Path(tempfile.mkdtemp(dir=_FOLDER.name), "adapters"))
    return Service(
        settings, keys, Admission(settings, SharedCounts(1, len(keys)), 0), EngineMode(1), adapters
    )


def on_loop(work):
    """Run a coroutine on the loop of the local servers."""
    return asyncio.run_coroutine_threadsafe(work, _loop()).result(120)


@cache
def _loop():
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


@cache
def _config(model, max_model_len, options):
    arguments = SimpleNamespace(structured_outputs_config=StructuredOutputsConfig())
    install_grammar_backend(arguments)
    model_config = ModelConfig(model, **json.loads(options))
    model_config.max_model_len = min(model_config.max_model_len, max_model_len)
    return VllmConfig(
        model_config=model_config,
        device_config=DeviceConfig("cpu"),
        scheduler_config=SchedulerConfig.default_factory(max_num_seqs=MAX_NUM_SEQS),
        structured_outputs_config=arguments.structured_outputs_config,
    )


@cache
def _checkpoint(model, max_model_len, options):
    return Checkpoint(_config(model, max_model_len, options), Settings(), Device("stub", fallback=False))


# What is built for a vocabulary takes seconds, and is found again by its identity.
_vocabulary = cache(Vocabulary.from_tokenizer)


@cache
def _stats():
    return Stats(_config(SMOLLM3, MAX_MODEL_LEN, "{}"), engines=[0], front_ends=1)


@cache
def _request_log():
    lines = []
    mock.patch("app.api.http.access_log.log_request", lines.append).start()
    return lines
