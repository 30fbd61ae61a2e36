import pytest

from tests.support.server import Server
from tests.support.templates import SMOLLM3


@pytest.fixture(scope="module")
def smollm2():
    with Server.smollm2() as server:
        yield server.wait_ready()


@pytest.fixture(scope="session")
def smollm3():
    """The real SmolLM3-3B on the CPU. It needs 15 GB of memory."""
    with Server(SMOLLM3, "--device", "cpu", "--max-model-len", 2048) as server:
        yield server.wait_ready(1800)
