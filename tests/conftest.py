"""Servers that many tests share. Each takes a while to start, so a test must leave them as it found them."""

from pathlib import Path

import pytest

from tests.support.collector import Collector
from tests.support.server import KEYS, XML_TEMPLATE, Server, environment
from tests.support.templates import SMOLLM2, SMOLLM3

_USE_SHARED_SERVERS = {"api", "conformance", "deploy", "model", "playground", "test_planning.py"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` runs two processes. One has the shared servers, so that none is started twice."""
    for item in items:
        parts = item.path.relative_to(Path(__file__).parent).parts
        item.add_marker(pytest.mark.xdist_group("own" if _USE_SHARED_SERVERS.isdisjoint(parts) else "shared"))


@pytest.fixture(scope="session")
def hermes():
    """Replayed SmolLM3: the model opens its own think block and writes JSON calls."""
    with Server.replay("--max-num-seqs", 4) as server:
        yield server.wait_ready()


@pytest.fixture(scope="session")
def xml():
    """Replayed, with Qwen3.6's template: the prompt opens the block and calls are XML."""
    with Server.replay("--max-num-seqs", 4, *XML_TEMPLATE) as server:
        yield server.wait_ready()


@pytest.fixture(scope="session")
def keyed(tmp_path_factory):
    """Replayed SmolLM3 as an operator would run it: keys, two front-ends, tight limits and tracing."""
    key_file = tmp_path_factory.mktemp("keys") / "keys.txt"
    key_file.write_text(f"{KEYS['ada']} name=ada\n{KEYS['capped']} name=capped max_sequences=2\n")
    flags = [
        *("--api-key", KEYS["unnamed"], "--api-key-file", key_file, "--api-server-count", 2),
        *("--served-model-name", "pilot", "harbour", "--allowed-origins", '["https://app.example"]'),
        *("--max-num-seqs", 4, "--max-num-queued-reqs", 8, "--max-num-queued-tokens", 6000),
        *("--max-stream-buffer-bytes", 2**18, "--client-timeout", 3, "--sse-keep-alive-interval", 1),
        *("--max-thinking-tokens", 5000, "--reasoning-field", "both"),
    ]
    env = {"PREFRONTAL_MAX_BODY_BYTES": str(2**20), "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
    with (
        Collector() as collector,
        Server.replay(*flags, "--otlp-traces-endpoint", collector.url, env=env, key=KEYS["ada"]) as server,
    ):
        server.collector = collector
        yield server.wait_ready()


@pytest.fixture(scope="session")
def smollm2():
    """The real SmolLM2-135M-Instruct on the CPU, with prefill chunks of 64 tokens."""
    flags = (
        "--dtype",
        "float32",
        "--max-model-len",
        2048,
        "--max-num-seqs",
        16,
        "--max-num-batched-tokens",
        64,
    )
    processors = ("--logits-processor", *(f"{n}=tests.support.processors:{n}" for n in ("say", "explode")))
    env = environment(PYTHONPATH=str(Path(__file__).parents[1]), OMP_NUM_THREADS="1")
    with Server(SMOLLM2, "--device", "cpu", *flags, *processors, env=env) as server:
        yield server.wait_ready()


@pytest.fixture(scope="session")
def smollm3():
    """The real SmolLM3-3B on the CPU, for slow tests. It needs 15 GB of memory."""
    with Server(SMOLLM3, "--device", "cpu", "--max-model-len", 2048) as server:
        yield server.wait_ready(1800)
