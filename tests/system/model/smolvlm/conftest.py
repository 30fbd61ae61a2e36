import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def smolvlm():
    with Server.smolvlm() as server:
        yield server.wait_ready()
