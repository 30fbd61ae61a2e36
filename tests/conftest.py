"""Servers that many tests share. Each takes a while to start, so a test must leave them as it found them."""

import pytest

from tests.support.server import XML_TEMPLATE, Server
from tests.support.templates import SMOLLM2, SMOLLM3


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
    with Server(SMOLLM2, "--device", "cpu", *flags) as server:
        yield server.wait_ready()


@pytest.fixture(scope="session")
def smollm3():
    """The real SmolLM3-3B on the CPU, for slow tests. It needs 15 GB of memory."""
    with Server(SMOLLM3, "--device", "cpu", "--max-model-len", 2048) as server:
        yield server.wait_ready(1800)
